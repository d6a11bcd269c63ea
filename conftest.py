"""The tests, and the ranks that they start, run the engine's checked build."""

import os

os.environ.setdefault("NUMBACOLL_BUILD", "checked")
