"""The trace of a job's calls: its events, its clock, its file, and the report on it."""
