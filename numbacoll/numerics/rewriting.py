"""The pass that gives a user's function NumPy's operators and weak Python numbers, before Numba types it.

It changes only functions that have `Rules` among their globals.
"""

import contextlib
import functools
import operator
import types
from typing import Any

import numpy as np

from . import operators
from .captures import map_tuple
from .dtypes import SHORT
from .operators import Rules

RULES = "__numbacoll_rules__"
_NUMBERS = (int, float, complex)
_FUNCTIONS = (types.BuiltinFunctionType, np.ufunc)
_LONGEST_FOLD = 1 << 12  # of an exponent or a shift, past which Python's own result could fill the memory


def weakened(value: Any, rules: Rules) -> Any:
    """A Python number in a type that Numba does not promote the operands with. Likewise a tuple of them."""
    if isinstance(value, tuple):
        items = map_tuple(functools.partial(weakened, rules=rules), value)
        is_split = len(set(map(type, items))) > len(set(map(type, value)))  # a loop needs one type
        return value if is_split else items
    if type(value) is int:
        if rules.has_uint64 and 0 <= value < (2**32 if rules.has_signed else 2**64):
            return np.uint32(value) if value < 2**32 else np.uint64(value)
        return np.int16(value) if rules.single and -SHORT <= value < SHORT else value
    if rules.single and type(value) in (float, complex):
        with np.errstate(over="ignore"):
            return np.float32(value) if type(value) is float else np.complex64(value)
    return value


def _folded(function: Any, operands: list[Any]) -> Any:
    """What Python makes of known numbers; None if that is no number that fits in 64 bits."""
    if not all(type(operand) in _NUMBERS for operand in operands):
        return None
    if function in (operator.pow, operator.lshift) and abs(operands[1]) > _LONGEST_FOLD:
        return None
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        result = function(*operands)
        if type(result) in (float, complex) or (type(result) is int and -(2**63) <= result < 2**64):
            return result
    return None


class _Rewriter:
    """`ir` is the module of the function's classes: numba-cuda has its own."""

    def __init__(self, ir: Any, function: Any, rules: Rules) -> None:
        self._ir, self._function, self._rules = ir, function, rules
        self._known: dict[str, Any] = {}  # the variables that only ever hold one Python object
        self._body: list[Any] = []

    def run(self) -> None:
        blocks = [self._function.blocks[label] for label in sorted(self._function.blocks)]
        targets = [line.target.name for block in blocks for line in block.find_insts(self._ir.Assign)]
        for block in blocks:
            self._body = []
            for line in block.body:
                if isinstance(line, self._ir.Assign):
                    self._rewrite(line, is_only=targets.count(line.target.name) == 1)
                self._body.append(line)
            block.body = self._body

    def _value_of(self, source: Any) -> Any:
        """None unless it is known."""
        ir = self._ir
        if isinstance(source, ir.Const | ir.Global | ir.FreeVar):
            return source.value
        if isinstance(source, ir.Var):
            return self._known.get(source.name)
        if not isinstance(source, ir.Expr):
            return None
        if source.op == "static_getitem" and isinstance(items := self._value_of(source.value), tuple):
            return items[source.index] if source.index in range(-len(items), len(items)) else None
        if source.op == "getattr" and isinstance(module := self._value_of(source.value), types.ModuleType):
            return found if isinstance(found := getattr(module, source.attr, None), _FUNCTIONS) else None
        if source.op == "unary":
            return _folded(source.fn, [self._value_of(source.value)])
        if source.op == "binop":
            return _folded(source.fn, [self._value_of(source.lhs), self._value_of(source.rhs)])
        return None

    def _variable(self, value: Any, line: Any) -> Any:
        variable = line.target.scope.redefine("$numbacoll", line.loc)
        self._body.append(self._ir.Assign(self._ir.Global("numbacoll", value, line.loc), variable, line.loc))
        self._function._definitions[variable.name].append(self._body[-1].value)
        return variable

    def _replace(self, line: Any, source: Any) -> None:
        definitions = self._function._definitions[line.target.name]
        definitions[:] = [source if old is line.value else old for old in definitions]
        line.value = source

    def _call_operator(self, line: Any, op: Any, spelt: Any, operands: list[Any]) -> None:
        """A known number reaches it whole, since the other operand decides its precision."""
        literals = [value if type(value := self._value_of(v)) in _NUMBERS else None for v in operands]
        args = [v if n is None else self._variable(n, line) for v, n in zip(operands, literals)]
        if op is divmod:
            function = operators.divide_with_remainder(self._rules, *literals)
        else:
            function = operators.binary(op, spelt, self._rules, *literals)
        self._replace(line, self._ir.Expr.call(self._variable(function, line), args, (), line.loc))

    def _rewrite(self, line: Any, is_only: bool) -> None:
        source, value = line.value, self._value_of(line.value)
        if is_only:
            self._known[line.target.name] = value
        if type(value) in _NUMBERS or isinstance(value, tuple):
            weak = weakened(value, self._rules)
            if weak is not value or isinstance(source, self._ir.Expr):
                self._replace(line, self._ir.Const(weak, line.loc))
        elif isinstance(source, self._ir.Expr):
            self._rewrite_expression(line, source)

    def _rewrite_expression(self, line: Any, source: Any) -> None:
        if source.op in ("binop", "inplace_binop"):
            op = source.fn if source.op == "binop" else source.immutable_fn
            if op in operators.BINARY:
                self._call_operator(line, op, source.fn, [source.lhs, source.rhs])
        elif source.op == "call" and not (source.kws or source.vararg):
            called = self._value_of(source.func)
            called = called if isinstance(called, _FUNCTIONS) else None
            if called in operators.UNARY and len(source.args) == 1:
                source.func = self._variable(operators.UNARY[called], line)
            elif called in operators.AS_OPERATORS and len(source.args) == 2:
                self._call_operator(line, operators.AS_OPERATORS[called], called, source.args)
        elif source.op in ("getiter", "getitem"):
            items = self._value_of(source.value)
            if isinstance(items, tuple) and set(map(type, items)) == {int, float}:  # such as coefficients
                source.value = self._variable(weakened(tuple(map(float, items)), self._rules), line)


@functools.cache
def register(rewrites: Any, ir: Any) -> None:
    """With the modules of those names, of Numba or of numba-cuda."""

    @rewrites.register_rewrite("before-inference")
    class Rewrite(rewrites.Rewrite):  # type: ignore[name-defined]
        """Numba makes one for each function, and offers it every block."""

        def __init__(self, state: Any) -> None:
            self.typing, self.is_done = state.typingctx, False

        def match(self, function: Any, block: Any, *_: Any) -> bool:
            rules = getattr(function.func_id.func, "__globals__", {}).get(RULES)
            if rules and not self.is_done:
                self.rewriter, self.block = _Rewriter(ir, function, rules), block
            return bool(rules) and not self.is_done

        def apply(self) -> Any:
            self.is_done = True
            self.rewriter.run()
            self.typing.refresh()  # so that it knows the operators made just now
            return self.block
