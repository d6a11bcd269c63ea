"""Memory by address."""

import mmap
import weakref

from ...jit import system
from ...jit.intrinsics import CACHE_LINE
from ...jit.structs import round_up


class Mapping:
    """Zeroed pages, shared if there is a descriptor. They cost memory only once touched.

    Python's `mmap` would keep a descriptor open for each.
    """

    def __init__(self, size: int, descriptor: int = -1) -> None:
        self.size, self.address = size, system.map_memory(size, descriptor)
        weakref.finalize(self, system.unmap_memory, self.address, size).atexit = False


class GuardedMapping(Mapping):
    """Private memory for the checked build. It ends at a page that cannot be touched."""

    def __init__(self, size: int) -> None:
        size, pages = round_up(size, CACHE_LINE), round_up(size, mmap.PAGESIZE)
        super().__init__(pages + mmap.PAGESIZE)
        system.forbid(self.address + pages, mmap.PAGESIZE)
        self.size, self.address = size, self.address + pages - size


class Window:
    """Part of a mapping, for NumPy. Arrays made from it keep it, and so the mapping, alive."""

    def __init__(self, mapping: Mapping, offset: int, size: int) -> None:
        self.mapping = mapping
        data = (mapping.address + offset, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}
