"""Which build of the engine this process runs, as `NUMBACOLL_BUILD` says.

The **checked** one keeps `assert` statements, and checks the bounds of its own memory. The **interpreted**
one also runs as plain Python, for debuggers. Both are for work on numbacoll itself.
"""

import os

NAME = os.environ.get("NUMBACOLL_BUILD") or "release"
if NAME not in ("release", "checked", "interpreted"):
    raise ImportError(f"NUMBACOLL_BUILD must be release, checked or interpreted, not {NAME!r}")

IS_CHECKED, IS_INTERPRETED = int(NAME != "release"), NAME == "interpreted"
