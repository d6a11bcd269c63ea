"""Run benchmarks beside three MPIs, Gloo, XGBoost, NumPy, numexpr and PyTorch, and print Markdown tables."""

import argparse
import signal
import sys

from . import encryption, healing, hosts, mpi_interface, operations, overheads, pytorch, speed, tracing

SUITES = {
    suite.__name__: suite
    for suite in (
        *(speed.allreduce, speed.two_shot, speed.patterns, speed.programs, overheads.overheads),
        *(speed.collectives, encryption.encryption, hosts.hosts, hosts.trips, hosts.compression),
        *(speed.messages, speed.njit, pytorch.pytorch, speed.tcp, speed.crowded, speed.fusion, speed.math),
        mpi_interface.mpi4py,
        *(operations.start, operations.failures, healing.elastic, tracing.trace, operations.tracker),
    )
}

parser = argparse.ArgumentParser("tools/bench", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
parser.add_argument("--rounds", type=int, default=5, help="turns that each library takes")
parser.add_argument("--seconds", type=float, default=0.2, help="for each figure in each round")
parser.add_argument("--calls", nargs="+", help="for collectives and mpi4py: only these")
parser.add_argument("--plot", metavar="FILE", help="for allreduce or trace: draw the picture")
options = parser.parse_args()
if unknown := set(options.suites) - SUITES.keys():
    parser.error(f"no suite {', '.join(sorted(unknown))}")
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that its namespaces and processes go too
for name in options.suites or SUITES:
    SUITES[name](options)
