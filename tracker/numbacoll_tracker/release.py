"""The release, which the tracker and the workers share. All ranks of a world must have the same one."""

__version__ = "0.3.0"

DATA_FORMAT = 3
"""The version of the bytes that ranks exchange over links and in shared memory."""

RELEASE = f"{__version__}, data format {DATA_FORMAT}"
"""What workers compare before any of those bytes move, since two installs of one version may differ."""
