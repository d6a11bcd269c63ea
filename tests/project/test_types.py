"""What a user's type checker makes of the public calls."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = """
from typing import assert_type
import numpy as np
from numpy.typing import NDArray
import numbacoll as nc

def use(comm: nc.Communicator, x: NDArray[np.float32], out: NDArray[np.int8], loss: float) -> None:
    assert_type(comm.allreduce(x, "avg"), NDArray[np.float32])
    assert_type(comm.allreduce(x, out=out), NDArray[np.int8])
    assert_type(comm.allreduce({"x": x}), dict[str, NDArray[np.float32]])
    assert_type(comm.allreduce(loss), float)
    assert_type(comm.reduce(x), NDArray[np.float32] | None)
    assert_type(comm.broadcast(x), NDArray[np.float32])
    assert_type(comm.allgather(x), NDArray[np.float32])
    assert_type(comm.allgatherv(x), list[NDArray[np.float32]])
    assert_type(comm.iallreduce(x).wait(), NDArray[np.float32])
    assert_type(comm.sendrecv(x, 1, out, None), NDArray[np.int8])
    assert_type(nc.wait_all([comm.irecv(out, nc.ANY)])[0], NDArray[np.int8])
    assert_type(comm.probe().src + comm.scan(1), int)
    assert_type(comm.empty(3, np.float32), NDArray[np.float32])
    assert_type(nc.scaled_add(x, x, b=0.5), NDArray[np.float32])
    comm.allreduce(x, nc.reducer(lambda a, b: a + b))
    comm.allreduce(x, "summ")  # wrong
    comm.reduce_scatter(x, op="mean")  # wrong
    comm.broadcast(x, root="0")  # wrong
    nc.scaled_add(x, x, rounding="random")  # wrong
"""


def test_an_arrays_type_comes_back_and_a_misspelt_op_fails(tmp_path):
    (path := tmp_path / "user.py").write_text(PROGRAM)
    line = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache", "--hide-error-context", path]
    report = subprocess.run(line, cwd=ROOT, capture_output=True, text=True).stdout
    failed = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert failed == wrong, report
