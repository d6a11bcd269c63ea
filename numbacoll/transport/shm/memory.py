"""Memory by address: sealed shared files, and mappings."""

import ctypes
import fcntl
import mmap
import os
import weakref

# A Python that was built for an old C library lacks these names, and `os.memfd_create`.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1033, 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def create_shared(size: int) -> int:
    """A descriptor of nameless memory. It cannot leak, and sealed, it cannot shrink under a reader."""
    if (descriptor := _libc.memfd_create(b"numbacoll", _CLOSE_ON_EXEC | _ALLOW_SEALING)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SEALS | _SEAL_SHRINK | _SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Mapping:
    """Zeroed pages, shared if there is a descriptor. They cost memory only once touched.

    Python's `mmap` would keep a descriptor open for each.
    """

    def __init__(self, size: int, descriptor: int = -1) -> None:
        flags = mmap.MAP_SHARED if descriptor >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.size = size
        self.address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if self.address == -1:
            raise MemoryError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False


class Window:
    """Part of a mapping, for NumPy. Arrays made from it keep it, and so the mapping, alive."""

    def __init__(self, mapping: Mapping, offset: int, size: int) -> None:
        self.mapping = mapping
        data = (mapping.address + offset, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}
