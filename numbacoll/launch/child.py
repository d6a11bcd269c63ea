"""The program that each of `spawn`'s processes runs."""

import mmap
import os
import sys

import cloudpickle

from . import outcomes


def main(job: int, reply: int) -> int:
    try:
        with mmap.mmap(job, 0, access=mmap.ACCESS_READ) as data:  # ranks share the file's position
            fn, args, init_kwargs = cloudpickle.loads(data)
        outcome = outcomes.run_rank(fn, args, init_kwargs)
        pickled = cloudpickle.dumps(outcome)
    except Exception as error:
        pickled = cloudpickle.dumps(outcome := outcomes.failed(error))
    with open(reply, "wb", closefd=False) as file:
        file.write(b"\0" + pickled)
    os.pwrite(reply, b"\1", 0)  # the reply is whole
    return int(outcome.error is not None)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
