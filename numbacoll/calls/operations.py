"""The table of public operations. Python's methods, Numba's, and the text of a mismatch all come from it.

An entry point takes an operation and then its arguments, in the order of the row's parameters. A collective's
started form is the same row, by way of the queue.
"""

import ast
import inspect
from typing import NamedTuple

from ..jit.functions import compiled
from ..transport import steps
from .bind import compressed, fixed, messages, objects, posted, scaled_add, vector
from .call import COLLECTIVE, MESSAGE, OUTSIDE, REQUEST, Call, operation

_DISCOVERS = ", since it discovers its sizes when it runs"


class TableRow(NamedTuple):
    address: int  # of its `Operation`
    parameters: inspect.Signature  # with the defaults that are literals


TABLE: dict[str, TableRow] = {}


def _row(
    name: str,
    parameters: str,
    binder: compiled[[Call], None],
    kind: int = steps.CHECK,
    scope: int = COLLECTIVE,
    not_recordable: str | None = None,
) -> int:
    listed = [part.strip().partition("=") for part in parameters.split(",") if part]
    signature = inspect.Signature(
        [
            inspect.Parameter(
                own,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=ast.literal_eval(default) if default else inspect.Parameter.empty,
            )
            for own, _, default in listed
        ]
    )
    TABLE[name] = TableRow(
        operation(name, binder, scope, not_recordable, list(signature.parameters), kind), signature
    )
    return TABLE[name].address


BARRIER = _row("barrier", "", fixed.bind_barrier)
ALLREDUCE = _row("allreduce", "x, op='sum', out=None", fixed.bind, steps.REDUCE)
REDUCE = _row("reduce", "x, op='sum', root=0, out=None", fixed.bind, steps.REDUCE)
SCAN = _row("scan", "x, op='sum', exclusive=False, out=None", fixed.bind, steps.SCAN)
REDUCE_SCATTER = _row("reduce_scatter", "x, op='sum', out=None", fixed.bind, steps.REDUCE_SCATTER)
BROADCAST = _row("broadcast", "x, root=0", fixed.bind, steps.BROADCAST)
ALLGATHER = _row("allgather", "x, out=None", fixed.bind, steps.GATHER)
GATHER = _row("gather", "x, root=0, out=None", fixed.bind, steps.GATHER)
ALLTOALL = _row("alltoall", "x, out=None", fixed.bind, steps.ALLTOALL)
ALLREDUCE_SCALED_ADD = _row("allreduce_scaled_add", "x, y, a=1, b=1, op='sum'", scaled_add.bind, steps.REDUCE)

# With a `compress`, two of those have a row of their own, so that the usual call spends nothing on it.
COMPRESSED_ALLREDUCE = operation(
    "allreduce", compressed.bind_allreduce, parameters=["x", "op", "out", "compress"], kind=steps.REDUCE
)
COMPRESSED_SCALED_ADD = operation(
    "allreduce_scaled_add", compressed.bind_scaled_add, parameters=["x", "y", "a", "b", "op", "compress"]
)

SCATTER = _row("scatter", "x, root=0", vector.bind_scatter, steps.VECTOR, not_recordable=_DISCOVERS)
SCATTERV = _row("scatterv", "parts, root=0", vector.bind_scatterv, steps.VECTOR, not_recordable=_DISCOVERS)
ALLGATHERV = _row("allgatherv", "x", vector.bind_gatherv, steps.VECTOR, not_recordable=_DISCOVERS)
GATHERV = _row("gatherv", "x, root=0", vector.bind_gatherv, steps.VECTOR, not_recordable=_DISCOVERS)
ALLTOALLV = _row("alltoallv", "parts", vector.bind_alltoallv, steps.VECTOR, not_recordable=_DISCOVERS)

BROADCAST_OBJECT = _row(
    "broadcast_object", "obj, root=0, pickle=False", objects.bind_broadcast, not_recordable=OUTSIDE
)
ALLGATHER_OBJECT = _row("allgather_object", "obj, pickle=False", objects.bind_gather, not_recordable=OUTSIDE)
GATHER_OBJECT = _row(
    "gather_object", "obj, root=0, pickle=False", objects.bind_gather, not_recordable=OUTSIDE
)
SCATTER_OBJECT = _row(
    "scatter_object", "objs, root=0, pickle=False", objects.bind_scatter, not_recordable=OUTSIDE
)


def _message(name: str, parameters: str, binder: compiled[[Call], None], scope: int) -> int:
    return _row(name, parameters, binder, steps.MESSAGE, scope, None if name == "sendrecv" else OUTSIDE)


SEND = _message("send", "x, dst, tag=0", messages.bind_arrays, MESSAGE)
RECV = _message("recv", "out, src, tag=0", messages.bind_arrays, MESSAGE)
SENDRECV = _message("sendrecv", "x, dst, out, src, tag=0", messages.bind_arrays, MESSAGE)
SEND_OBJECT = _message("send_object", "obj, dst, tag=0, pickle=False", messages.bind_send_object, MESSAGE)
RECV_OBJECT = _message("recv_object", "src, tag=0, pickle=False", messages.bind_recv_object, MESSAGE)
ISEND = _message("isend", "x, dst, tag=0", posted.bind_isend, REQUEST)
IRECV = _message("irecv", "out, src, tag=0", posted.bind_irecv, REQUEST)
ISEND_OBJECT = _message("isend_object", "obj, dst, tag=0, pickle=False", posted.bind_isend_object, REQUEST)
IRECV_OBJECT = _message("irecv_object", "src, tag=0, pickle=False", posted.bind_irecv, REQUEST)
PROBE = _message("probe", "src, tag, wait=True", messages.bind_probe, REQUEST)
