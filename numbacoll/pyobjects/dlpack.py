"""DLPack's structs and numbers."""

from ..jit.structs import Inline, Int32, Struct, UInt8, UInt16, Words
from .capi import pointer_in

ON_CPU, ON_CUDA, ON_PINNED, ON_MANAGED = 1, 2, 3, 13  # pinned memory is the host's, managed memory the GPU's
READ_ONLY, COPIED = 1, 2
COMPLEX = 5
PLAIN_NAME_LENGTH = len("dltensor")


class Tensor(Struct):
    data: int
    device_type: Int32
    device_index: Int32
    ndim: Int32
    code: UInt8
    bits: UInt8
    lanes: UInt16
    shape: Words
    strides: Words  # in elements; null for C order
    byte_offset: int


class Versioned(Struct):
    major: Int32
    minor: Int32
    context: int
    deleter: int
    flags: int
    tensor: Inline[Tensor]


class ExchangeTable(Struct):
    major: Int32
    minor: Int32
    older: int
    allocate: int
    export_owning: int
    import_owning: int
    export: int
    current_stream: int


def table_of(kind: type) -> ExchangeTable:
    """Give the C functions that describe an array of this type, or null if it has none."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    table = ExchangeTable(pointer_in(capsule, b"dlpack_exchange_api") if capsule else 0)
    return table if table and table.major == 1 and table.export else ExchangeTable(0)
