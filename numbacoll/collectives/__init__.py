"""The check that opens every collective, and the algorithms that follow it."""
