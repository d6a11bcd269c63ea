"""Users' scalar functions: checked, frozen on first use, and typed by Numba."""

import functools
import inspect
import re
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from . import captures, dtypes
from .captures import Function
from .dtypes import DType


def explain(function: Any, values: tuple[DType, ...], error: Exception) -> str:
    """Numba's page of diagnostics, cut to the cause and the user's line."""
    code = function.__code__
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    cause = lines[0] if lines else type(error).__name__
    if call := re.search(r">>> (.*)", text):
        cause = f"no implementation of {call[1]}"
    line = getattr(getattr(error, "loc", None), "line", None) or code.co_firstlineno
    return (
        f"cannot compile {function.__name__}({', '.join(d.name for d in values)}) "
        f"at {code.co_filename}, line {line}: {cause[:200]}"
    )


def parameters_of(function: Function) -> dict[str, Any]:
    """Each one's default, or `inspect.Parameter.empty`."""
    found = inspect.signature(function, follow_wrapped=False).parameters
    return {name: parameter.default for name, parameter in found.items()}


def value_dtypes(stored: Sequence[DType]) -> list[DType]:
    """The types in which a function sees these operands."""
    unsigned = dtypes.named("uint32") if dtypes.UINT64 in stored else dtypes.INT64  # so that they mix with it
    by_kind = {"i": dtypes.INT64, "u": unsigned}
    return [d if d == dtypes.UINT64 else by_kind.get(d.kind) or dtypes.widened(d) for d in stored]


class UserFunction:
    """Its first `arity` parameters are operands. Any others keep their defaults, as constants."""

    arity: int

    def __init__(self, function: Callable[..., Any]) -> None:
        function = getattr(function, "py_func", function)
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"expected a Python function, not {type(function).__name__}")
        if function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise TypeError(f"{function.__name__} must take plain arguments, not *args or **kwargs")
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self.function = function
        self._typed: dict[Any, tuple[Callable[..., Any], DType]] = {}

    @functools.cached_property
    def frozen(self) -> Any:
        return captures.freeze(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code stays behind. The copy has no importable name, so it travels by value."""
        return type(self), (vars(self).get("frozen") or captures.freeze(self.function),)

    def fingerprint(self) -> str:
        def unwrap(value: Any) -> Any:
            is_jitted = type(value).__module__.startswith("numba.") and hasattr(value, "py_func")
            return value.frozen if isinstance(value, UserFunction) else value.py_func if is_jitted else value

        return captures.fingerprint(self.frozen, unwrap)

    def specialise(
        self, values: tuple[DType, ...], arrays: Sequence[DType], precision: DType
    ) -> tuple[Callable[..., Any], DType]:
        """The function to put in a kernel, and the dtype that it returns.

        `arrays` are the dtypes of the operands that are not Python numbers.
        """
        from numba.core import ir, rewrites

        from . import rewriting
        from .operators import Rules

        rewriting.register(rewrites, ir)
        single = dtypes.widened(precision) in (dtypes.FLOAT32, dtypes.COMPLEX64)
        rules = Rules(single, dtypes.UINT64 in values, any(dtype.kind == "i" for dtype in arrays))
        if (values, rules) not in self._typed:
            function = self._prepared(rules, {})
            self._typed[values, rules] = function, _returned_dtype(function, values)
        return self._typed[values, rules]

    def _prepared(self, rules: Any, copies: dict["UserFunction", Function]) -> Function:
        """A copy that kernels can call, as can the other functions in `copies`."""
        from .elements import inlined
        from .rewriting import RULES, weakened

        modules: dict[int, types.ModuleType] = {}

        def prepare(value: Any) -> Any:
            if captures.is_users_module(value):
                return captures.map_module(prepare, value, self.frozen, modules)
            return value._prepared(rules, copies) if isinstance(value, UserFunction) else value

        if self not in copies:
            function = copies[self] = captures.blank_copy(self.frozen)
            captures.fill(function, self.frozen, prepare).__globals__[RULES] = rules
            _without_keyword_only(function)
            function.__defaults__ = tuple(weakened(value, rules) for value in function.__defaults__ or ())
            inlined(function)
        return copies[self]


def _without_keyword_only(function: Function) -> None:
    """Numba takes none."""
    code, defaults = function.__code__, list(parameters_of(function).values())
    count = code.co_argcount + code.co_kwonlyargcount
    function.__code__ = code.replace(co_argcount=count, co_kwonlyargcount=0)
    last_required = max((i for i in range(count) if defaults[i] is inspect.Parameter.empty), default=-1)
    function.__defaults__, function.__kwdefaults__ = tuple(defaults[last_required + 1 :]), None


def _returned_dtype(function: Function, values: tuple[DType, ...]) -> DType:
    import numba
    from numba.np.numpy_support import as_dtype

    from ..jit.compiler import KERNEL_OPTIONS, compiling

    constants = list(parameters_of(function).values())[len(values) :]
    try:
        with compiling(), warnings.catch_warnings(action="ignore"):
            signature = (*map(numba.from_dtype, values), *map(numba.types.Omitted, constants))
            compiled = numba.njit([signature], **KERNEL_OPTIONS)(function)
    except Exception as error:
        raise TypeError(explain(function, values, error)) from None
    returned = numba.types.unliteral(compiled.nopython_signatures[0].return_type)
    if not isinstance(returned, numba.types.Number | numba.types.Boolean):
        code = function.__code__
        raise TypeError(
            f"{function.__name__} at {code.co_filename}, line {code.co_firstlineno} "
            f"must return one number, not {returned}"
        )
    return as_dtype(returned)
