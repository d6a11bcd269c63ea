"""`MPI.Exception`, numbacoll's errors as such, and the refusal of what is left out."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from .. import errors
from . import constants
from .constants import ERR_NOT_SAME, ERR_OTHER, ERR_PROC_ABORTED, ERR_PROC_FAILED, ERR_TRUNCATE, ERR_UNKNOWN

_NAMES = {code: name for name, code in vars(constants).items() if name.startswith(("ERR_", "SUCCESS"))}
_CLASSES: dict[Any, int] = {errors.RankFailedError: ERR_PROC_FAILED, errors.AbortedError: ERR_PROC_ABORTED}


def Get_error_class(errorcode: int) -> int:
    return errorcode if errorcode in _NAMES else ERR_UNKNOWN


def Get_error_string(errorcode: int) -> str:
    return f"MPI_{_NAMES[Get_error_class(errorcode)]}"


@functools.total_ordering
class MPIError(RuntimeError):
    """It is `MPI.Exception`, and compares as its error code does."""

    def __init__(self, ierr: int = 0, text: str = "") -> None:
        self.error_code = ierr if ierr >= 0 else ERR_UNKNOWN
        super().__init__(Get_error_string(self.error_code) + f": {text}" * bool(text))

    def Get_error_code(self) -> int:
        return self.error_code

    def Get_error_class(self) -> int:
        return Get_error_class(self.error_code)

    def Get_error_string(self) -> str:
        return str(self)

    error_class, error_string = property(Get_error_class), property(Get_error_string)
    __int__ = __hash__ = Get_error_code

    def __bool__(self) -> bool:
        return self.error_code != 0

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, int | MPIError) and self.error_code == int(other)

    def __lt__(self, other: Any) -> bool:
        return self.error_code < int(other)

    def __repr__(self) -> str:
        return f"MPI.Exception({self.error_code})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (getattr(self, "_kind", None), self.args), vars(self)


@functools.cache
def _also_mpis(kind: Any) -> Any:
    members = {"__module__": kind.__module__, "__init__": kind.__init__, "__repr__": kind.__repr__}
    code = _CLASSES.get(kind, ERR_OTHER)
    return type(kind.__name__, (MPIError, kind), members | {"_kind": kind, "error_code": code})


def _unpickled(kind: Any, args: tuple[Any, ...]) -> MPIError:
    return MPIError.__new__(_also_mpis(kind) if kind else MPIError, *args)


def translated(error: BaseException, is_collective: bool = True) -> BaseException:
    """Give one of numbacoll's errors as one that is an `MPI.Exception` too. Any other stays as it is."""
    if not isinstance(error, errors.Error) or isinstance(error, MPIError):
        return error
    vars(both := _unpickled(type(error), error.args)).update(vars(error))
    if isinstance(error, errors.MismatchError):  # the ends of a message can disagree only in its length
        both.error_code = ERR_NOT_SAME if is_collective else ERR_TRUNCATE
    return both


def refuse(name: str, what: str) -> NoReturn:
    raise NotImplementedError(f"{name} is not implemented: numbacoll's MPI has no {what}")


def left_out(name: str, what: str) -> Callable[..., NoReturn]:
    """Make a function or method that raises when it is called."""

    def function(*args: Any, **keywords: Any) -> NoReturn:
        refuse(name, what)

    function.__name__ = name.rpartition(".")[2]
    return function


def leave_out(cls: type, what: str, names: str) -> None:
    for name in names.split():
        setattr(cls, name, left_out(f"{cls.__name__}.{name}", what))
