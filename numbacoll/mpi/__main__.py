"""`python -m numbacoll.mpi script.py` runs an mpi4py program under any launcher."""

import os
import runpy
import sys

from . import substitution

del sys.argv[0]
is_module = sys.argv[:1] == ["-m"]
del sys.argv[:is_module]
if not sys.argv:
    sys.exit("usage: python -m numbacoll.mpi (SCRIPT | -m MODULE) [ARGUMENT ...]")
substitution.install()
if is_module:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path[: int(not sys.flags.safe_path)] = [os.path.dirname(os.path.realpath(sys.argv[0]))]
    runpy.run_path(sys.argv[0], run_name="__main__")
