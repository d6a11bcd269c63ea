"""Binds the calls that Python puts together from parts, and programs, whose steps are bound already."""

import functools
from typing import Any, NoReturn

from ...jit.functions import callback, compiled, inline, preloaded
from ...pyobjects import capi as py
from ...pyobjects.arena import adopt
from ...pyobjects.work import add_check, add_python
from ...transport.steps import Step
from ..call import LOCAL, OUTSIDE, STARTED, Call, operation, sign


@callback
def _call_python(call: Call, function: Any) -> Any:
    return function(call.comm_state.owner.value.python_call(call))


@preloaded  # `close` and `shrink` must work with no descriptor to spare
@compiled
def _in_python(call: Call) -> None:
    """Bind a call that Python makes. The arguments are a name, and a function that makes the whole call."""
    call.text, call.has_check = call.args[0], False
    call.result = adopt(call.arena, _call_python(call, call.args[1]))


@preloaded
@compiled
def _agree(call: Call) -> None:
    sign(call, py.as_word(call.args[0]))


@compiled
def _fail_check(call: Call) -> None:
    call.signature = 0


@inline
def _note_program(call: Call) -> None:
    """Make later blocking messages wait for a started program, which may have messages of its own."""
    if call.mode == STARTED:
        call.comm_state.queue.after_programs = call.comm_state.queue.started.value + 1


@compiled
def _program(call: Call) -> None:
    """Bind a program's run.

    The arguments are the first step's address, the signature, the text, and whatever keeps the steps alive.
    """
    call.first, call.text = Step(py.as_word(call.args[0])), call.args[2]
    sign(call, py.as_word(call.args[1]))
    _note_program(call)


@compiled
def _python_step(call: Call) -> None:
    """Bind one step that Python does.

    The arguments are a text, and a function that opens with a check of its own.
    """
    call.text, call.has_check = call.args[0], False
    add_python(call, call.args[1])
    _note_program(call)


@callback
def _with_dispatcher(call: Call, function: Any) -> Any:
    return functools.partial(function, call.comm_state.owner.value)


@compiled
def _python_collective(call: Call) -> None:
    """Bind a collective that Python makes when its turn comes, from the parts that a `Dispatcher` has.

    The arguments are a text, its signature, and a function that takes the dispatcher.
    """
    call.text = call.args[0]
    sign(call, py.as_word(call.args[1]))
    add_check(call)
    add_python(call, adopt(call.arena, _with_dispatcher(call, call.args[2])))


IN_PYTHON = operation("a call", _in_python, not_recordable=OUTSIDE)
LOCALLY = operation("a call", _in_python, LOCAL, OUTSIDE)
AGREE = operation("agree", _agree)  # takes a signature
PROGRAM = operation("program", _program, not_recordable=OUTSIDE)
PYTHON_STEP = operation("program", _python_step, not_recordable=OUTSIDE)
PYTHON_COLLECTIVE = operation("a collective", _python_collective, not_recordable=OUTSIDE)
FAIL_CHECK = operation(
    "fail check", _fail_check
)  # takes part in the check, so that no rank is left waiting, and fails it


def refusal(name: str, error: Exception) -> tuple[Any, ...]:
    """Give a collective, with its arguments, that raises the error and tells the other ranks."""

    def refuse(call: object) -> NoReturn:
        raise error

    return IN_PYTHON, name, refuse


def name_of(call: Call) -> str:
    is_named = call.operation.address in (IN_PYTHON, LOCALLY)
    return (call.args[0] if is_named else call.operation.name).value
