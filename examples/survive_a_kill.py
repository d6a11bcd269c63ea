"""The digits training again, but one rank is killed half way and the rest carry on.

numbacoll run -n 4 --max-failures 1 examples/survive_a_kill.py
"""

import os
import signal
import sys

import numbacoll as nc
from train_digits import EPOCHS, batches, compare, initial_weights, step


def main() -> bool:
    comm = nc.init()
    doomed = comm.rank == 1
    schedule = [batch for epoch in range(EPOCHS) for batch in batches(epoch)]
    done, good = 0, initial_weights()
    recovering = False
    while True:
        try:
            if recovering:
                # Survivors may have failed at different steps, so all take the furthest one's state.
                progress = comm.allgather(done)
                done, good = comm.broadcast((done, good.copy()), root=int(progress.argmax()))
                recovering = False
                if comm.rank == 0:
                    print(f"{comm.world_size} ranks go on from step {done}")
            if done == len(schedule):
                comm.barrier()  # no rank leaves while another may still need its state
                break
            if doomed and done == len(schedule) // 2:
                os.kill(os.getpid(), signal.SIGKILL)
            weights = good.copy()  # a call that fails leaves its output undefined
            step(comm, weights, schedule[done])
            done, good = done + 1, weights
        except nc.RankFailedError as error:
            print(f"at step {done}: {error}")
            comm, recovering = comm.shrink(), True
    comm.close()
    return comm.rank != 0 or compare(good)


if __name__ == "__main__":
    sys.exit(not main())
