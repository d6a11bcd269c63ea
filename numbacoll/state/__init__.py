"""An elastic job's state: copying it, comparing it between ranks, and making it again in another process."""
