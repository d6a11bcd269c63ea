"""The release, which the tracker and the workers share. All ranks of a world must have the same one."""

__version__ = "0.3.0"

UNSTATED = "0.1.0"  # its workers and its tracker send no release
