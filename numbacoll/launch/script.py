"""The program that each of `numbacoll run`'s processes runs: the user's script, and a note of its failure.

It is run by path and imports nothing of ours, so a script pays only for what it imports itself.
"""

import os
import runpy
import sys
import time
import traceback


def main() -> None:
    notes, mode, *sys.argv = sys.argv[1:]
    pid = os.getpid()
    sys.path.insert(0, os.getcwd() if mode == "module" else os.path.dirname(os.path.realpath(sys.argv[0])))
    try:
        if mode == "module":
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        if os.getpid() == pid:
            echo = type(error).__module__ == "numbacoll.errors"
            line = traceback.format_exception_only(error)[0 if not isinstance(error, SyntaxError) else -1]
            os.pwrite(
                int(notes), f"{int(echo)} {time.time():.6f} {line.strip()}".encode(errors="replace")[:4096], 0
            )
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename in (__file__, runpy.run_path.__code__.co_filename):
            trace = trace.tb_next
        sys.last_value = error  # so that open communicators abort at exit, with this as the reason
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


if __name__ == "__main__":
    main()
