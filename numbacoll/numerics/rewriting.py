"""The pass that gives a user's function NumPy's rules, before Numba types it.

Every number in the function becomes a `Value`, and every operation on one a call of a rule. What has no
rule is left to Numba: it gets plain numbers, and its result becomes a `Value` again.

The function's first argument is a pair: the words of the captured values, and the argument itself.
"""

import collections
import functools
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba.core.types import none

from . import containers, library, terms, ufuncs
from .captures import SIGNATURE, CapturedArray, CapturedNumber
from .terms import Other
from .value_types import refuse

_UNKNOWN = object()
_ON_TUPLES = (len, iter, enumerate, zip, reversed)
Rule = Callable[..., Any]


class _Method(NamedTuple):
    """One that has a rule, and the variable that it was looked up on."""

    name: str
    owner: Any


def arguments_for(typing: Any, function: Any, words: Any, /, *args: Any, **keywords: Any) -> tuple[Any, ...]:
    """Give all that a rewritten function takes, in order."""
    signature = vars(function)[SIGNATURE]
    try:
        given = signature.bind(*args, **keywords).arguments
    except TypeError as error:
        raise refuse(f"{function.__name__}: {error}") from None
    first, *rest = (
        given[name] if name in given else containers.loaded(typing, parameter.default, words)
        for name, parameter in signature.parameters.items()
    )
    return (words, first), *rest


def _on_numbers(rule: Rule, function: Any, typing: Any, /, *args: Any, **keywords: Any) -> Any:
    """Apply the rule for a function, if its arguments are numbers. Otherwise leave the call to Numba."""
    given = [*args, *keywords.values()]
    parts = terms.leaves_of(tuple(given)) if function in library.TAKING_TUPLES else given
    if any(isinstance(x, tuple) or (isinstance(x, Other) and x.type != none) for x in parts):
        if keywords:
            raise refuse(f"{function.__name__} takes keywords only with numbers")
        return terms.delegated(typing, function, args)
    args = tuple(None if isinstance(x, Other) else x for x in args)
    keywords = {name: None if isinstance(x, Other) else x for name, x in keywords.items()}
    try:
        inspect.signature(rule).bind(*args, **keywords)
    except TypeError as error:
        raise refuse(f"{function.__name__}: {error}") from None
    return rule(*args, **keywords)


class _Rewriter:
    """`ir` is the module of the function's classes: numba-cuda has its own."""

    def __init__(self, ir: Any, function: Any) -> None:
        self._ir, self._function = ir, function
        self._blocks = [function.blocks[label] for label in sorted(function.blocks)]
        lines = [line for block in self._blocks for line in block.find_insts(ir.Assign)]
        counts = collections.Counter(line.target.name for line in lines)
        self._sources = {line.target.name: line.value for line in lines if counts[line.target.name] == 1}
        self._called = {line.value.func.name for line in lines if getattr(line.value, "op", "") == "call"}
        self._known: dict[str, Any] = {}  # the variables that only ever hold one Python object
        self._body: list[Any] = []
        self._scope, self._loc, self._words = self._blocks[0].scope, self._blocks[0].loc, None

    def run(self) -> None:
        for block in self._blocks:
            self._body, self._scope = [], block.scope
            for line in block.body:
                self._loc = line.loc
                self._rewrite(line)
                self._body.append(line)
            block.body = self._body
        while self._drop_unused():
            pass
        self._function._definitions = definitions = collections.defaultdict(list)
        for line in (line for block in self._blocks for line in block.find_insts(self._ir.Assign)):
            definitions[line.target.name].append(line.value)

    def _drop_unused(self) -> bool:
        """Remove the objects that rules have taken the place of, since Numba has no type for some."""
        lines = [line for block in self._blocks for line in block.body]
        counts = collections.Counter(variable.name for line in lines for variable in line.list_vars())
        unused = {name for name in self._known if counts[name] == 1}
        for block in self._blocks:
            block.body = [
                line
                for line in block.body
                if not (isinstance(line, self._ir.Assign) and line.target.name in unused)
            ]
        return bool(unused)

    # Making code

    def _variable(self, source: Any) -> Any:
        variable = self._scope.redefine("$numbacoll", self._loc)
        self._body.append(self._ir.Assign(source, variable, self._loc))
        return variable

    def _call_of(self, rule: Rule, *variables: Any) -> Any:
        """Give an expression for `rule(typing, *variables)`."""
        ir, loc = self._ir, self._loc
        function = self._variable(ir.Global("numbacoll", terms.as_intrinsic(rule), loc))
        return ir.Expr.call(function, [self._variable(ir.Expr.build_tuple(list(variables), loc))], (), loc)

    def _apply(self, rule: Rule, *variables: Any) -> Any:
        """Give a variable for `rule(*variables)`."""
        return self._variable(self._call_of(lambda typing, *args: rule(*args), *variables))

    def _plain(self, variable: Any) -> Any:
        """Give a variable as Numba takes it. A constant stays one, since some of its functions need that."""
        value = self._known.get(variable.name, _UNKNOWN)
        leaves = terms.leaves_of(value)
        if value is _UNKNOWN or any(isinstance(leaf, CapturedNumber | CapturedArray) for leaf in leaves):
            return self._apply(terms.plain, variable)
        return (
            self._variable(self._ir.Const(value, self._loc)) if containers.holds_numbers(value) else variable
        )

    def _with_arguments(self, rule: Rule, args: Sequence[Any], call: Any = None) -> Any:
        """Give an expression for `rule(typing, *args)`, with the rest of that call's arguments."""
        names, keywords = zip(*call.kws) if call and call.kws else ((), ())
        starred = [call.vararg] if call and call.vararg else []

        def spread(typing: Any, *given: Any) -> Any:
            named, rest = dict(zip(names, given)), given[len(names) :]
            return rule(typing, *(rest[:-1] + tuple(rest[-1]) if starred else rest), **named)

        return self._call_of(spread, *keywords, *args, *starred)

    def _by_rule(self, rule: Rule, function: Any, args: Sequence[Any], call: Any = None) -> Any:
        return self._with_arguments(functools.partial(_on_numbers, rule, function), args, call)

    # Statements

    def _rewrite(self, line: Any) -> None:
        ir = self._ir
        if isinstance(line, ir.Assign):
            value = self._value_of(line.value)
            if value is not _UNKNOWN and line.target.name in self._sources:
                self._known[line.target.name] = value
            line.value = self._rewritten(line, value)
        elif isinstance(line, ir.Branch):
            line.cond = self._apply(terms.plain, line.cond)
        elif isinstance(line, ir.SetItem | ir.StaticSetItem):
            index = "index" if isinstance(line, ir.SetItem) else "index_var"
            setattr(line, index, self._apply(containers.checked_index, line.target, getattr(line, index)))
            line.value = self._plain(line.value)
        elif isinstance(line, ir.SetAttr):
            line.value = self._plain(line.value)
        elif isinstance(line, ir.Print):
            line.args = list(map(self._plain, line.args))

    def _value_of(self, source: Any) -> Any:
        ir = self._ir
        if isinstance(source, ir.Const | ir.Global | ir.FreeVar):
            return source.value
        if isinstance(source, ir.Var):
            return self._known.get(source.name, _UNKNOWN)
        if not isinstance(source, ir.Expr) or source.op not in ("static_getitem", "getattr"):
            return _UNKNOWN
        owner = self._value_of(source.value)
        if source.op == "static_getitem":
            is_item = isinstance(owner, tuple) and source.index in range(-len(owner), len(owner))
            return owner[source.index] if is_item else _UNKNOWN
        if isinstance(owner, types.ModuleType) or source.attr in getattr(owner, "_fields", ()):
            return getattr(owner, source.attr, _UNKNOWN)
        return _Method(source.attr, source.value) if source.attr in ("astype", *library.METHODS) else _UNKNOWN

    def _rewritten(self, line: Any, value: Any) -> Any:
        source = line.value
        if isinstance(source, self._ir.Arg) and source.index == 0:
            pair = self._variable(source)
            self._words = self._variable(self._ir.Expr.static_getitem(pair, 0, None, self._loc))
            return self._ir.Expr.static_getitem(pair, 1, None, self._loc)
        if not isinstance(value, _Method) and containers.holds_numbers(value):
            return self._call_of(lambda typing, words: containers.loaded(typing, value, words), self._words)
        if value is not _UNKNOWN or not isinstance(source, self._ir.Expr):
            return source
        rewrite = getattr(self, f"_on_{source.op}", None)
        return rewrite(source, line.target) if rewrite else source

    # Expressions, by their `op`

    def _operator(self, op: Any, spelt: Any, *operands: Any) -> Any:
        """Give the call that takes an operator's place.

        For anything but numbers it is Numba's `spelt`, which may be the operator's form in place.
        """
        if op not in ufuncs.OF_OPERATORS:
            return self._call_of(lambda typing, *args: terms.delegated(typing, spelt, args), *operands)
        last = self._sources.get(operands[-1].name)
        is_negated = isinstance(last, self._ir.Expr) and last.op == "unary" and last.fn is operator.neg
        rule = (
            ufuncs.negative_power
            if op is operator.pow and is_negated
            else functools.partial(ufuncs.operate, op)
        )
        return self._by_rule(rule, spelt, operands)

    def _on_unary(self, source: Any, target: Any) -> Any:
        return self._operator(source.fn, source.fn, source.value)

    def _on_binop(self, source: Any, target: Any) -> Any:
        if source.fn in (operator.is_, operator.is_not):  # Numba prunes branches by these
            return source
        return self._operator(source.fn, source.fn, source.lhs, source.rhs)

    def _on_inplace_binop(self, source: Any, target: Any) -> Any:
        return self._operator(source.immutable_fn, source.fn, source.lhs, source.rhs)

    def _on_getattr(self, source: Any, target: Any) -> Any:
        if (function := library.ATTRIBUTES.get(source.attr)) and (rule := library.rule_for(function)):
            return self._by_rule(rule, function, [source.value])
        if target.name not in self._called:
            return self._apply(containers.field_of, self._variable(source), source.value)
        return self._ir.Expr.getattr(self._plain(source.value), source.attr, self._loc)

    def _on_getitem(self, source: Any, target: Any) -> Any:
        container = self._apply(containers.alike, source.value)
        index = self._apply(containers.checked_index, container, source.index)
        item = self._variable(self._ir.Expr.getitem(container, index, self._loc))
        return self._apply(containers.item_of, item, container)

    def _on_static_getitem(self, source: Any, target: Any) -> Any:
        index = source.index_var
        if index is None:  # it unpacks a tuple
            return source
        if containers.holds_numbers(source.index):
            index = self._apply(containers.checked_index, source.value, index)
        item = self._variable(self._ir.Expr.static_getitem(source.value, source.index, index, self._loc))
        return self._apply(containers.item_of, item, source.value)

    def _on_exhaust_iter(self, source: Any, target: Any) -> Any:
        return self._apply(containers.item_of, self._variable(source), source.value)

    def _on_getiter(self, source: Any, target: Any) -> Any:
        return self._ir.Expr.getiter(self._apply(containers.alike, source.value), self._loc)

    def _on_pair_first(self, source: Any, target: Any) -> Any:
        iterator = self._sources[source.value.name].value
        return self._apply(
            lambda item, of: containers.next_item(item, of.type), self._variable(source), iterator
        )

    def _on_build_list(self, source: Any, target: Any) -> Any:
        source.items = list(map(self._plain, source.items))
        return source

    _on_build_set = _on_build_list

    def _on_call(self, call: Any, target: Any) -> Any:
        called = self._known.get(call.func.name)
        if isinstance(called, _Method):
            return self._method_call(called, call)
        if SIGNATURE in getattr(called, "__dict__", ()):
            rule = lambda typing, *args, **keywords: arguments_for(typing, called, *args, **keywords)  # noqa: E731
            arguments = self._variable(self._with_arguments(rule, [self._words, *call.args], call))
            return self._ir.Expr.call(call.func, [], (), self._loc, vararg=arguments)
        if callable(called) and (found := library.rule_for(called)):
            return self._by_rule(found, called, call.args, call)
        return self._call_of_numbas(called, call)

    def _method_call(self, method: _Method, call: Any) -> Any:
        if method.name != "astype":
            return self._by_rule(*library.METHODS[method.name], [method.owner, *call.args], call)
        dtype = self._known.get(call.args[0].name) if len(call.args) == 1 else None
        return self._by_rule(*library.astype(dtype), [method.owner])

    def _call_of_numbas(self, called: Any, call: Any) -> Any:
        if isinstance(called, type) and issubclass(called, tuple):
            return call
        given = [*call.args, *(value for _, value in call.kws), *[call.vararg] * bool(call.vararg)]
        keeps_values = called in _ON_TUPLES
        convert = functools.partial(self._apply, containers.alike) if keeps_values else self._plain
        keywords = [(name, self._plain(value)) for name, value in call.kws]
        starred = call.vararg and self._plain(call.vararg)
        own = self._ir.Expr.call(
            call.func, list(map(convert, call.args)), keywords, self._loc, vararg=starred
        )
        if keeps_values or isinstance(called, type):
            return own
        return self._with_result(called, self._variable(own), given, bool(call.kws or call.vararg))

    def _with_result(self, called: Any, result: Any, given: list[Any], is_complicated: bool) -> Any:
        """Give the result of one of Numba's functions its dtype. `called` is None for a method."""
        module = str(getattr(called, "__module__", ""))
        numbers = [
            x for x in given if x.name not in self._known or containers.holds_numbers(self._known[x.name])
        ]

        def rule(result: Any, *args: Any) -> Any:
            result = terms.result_of(result, args, called is None or module.startswith("numpy"))
            asks_numpy = module == "numpy" and len(numbers) == len(given) and not is_complicated
            return library.in_numpys_dtype(result, called, args) if asks_numpy else result

        return self._apply(rule, result, *numbers)


@functools.cache
def register(rewrites: Any, ir: Any) -> None:
    """Add the pass to Numba or to numba-cuda, given its modules of those names."""

    @rewrites.register_rewrite("before-inference")
    class Rewrite(rewrites.Rewrite):  # type: ignore[name-defined]
        """Numba makes one for each function, and offers it every block."""

        def __init__(self, state: Any) -> None:
            self.typing, self.is_done = state.typingctx, False

        def match(self, function: Any, block: Any, *_: Any) -> bool:
            self.function, self.block = function, block
            return SIGNATURE in getattr(function.func_id.func, "__dict__", ()) and not self.is_done

        def apply(self) -> Any:
            self.is_done = True
            _Rewriter(ir, self.function).run()
            self.typing.refresh()  # so that it knows the intrinsics made just now
            return self.block
