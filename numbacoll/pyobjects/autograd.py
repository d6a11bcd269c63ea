"""Tells PyTorch's autograd what a call does to tensors, which it cannot see for itself.

A write raises the tensor's version. A result that depends on a tensor which needs gradients gets a node in
the graph whose backward pass raises, since no call here is differentiable.
"""

import functools
from typing import Any, NoReturn

from ..buffers.buffer import Buffer
from ..jit.functions import callback, compiled, inline, text
from ..jit.structs import PyObject
from . import capi as py
from .arena import Arena, adopt
from .kinds import kind_of

_REQUIRES_GRAD, _IS_LEAF = text("requires_grad"), text("is_leaf")


@functools.cache
def _dead_end() -> Any:
    from torch.autograd import Function

    class NumbacollCall(Function):
        @staticmethod
        def forward(context: Any, result: Any, *sources: Any) -> Any:
            context.mark_dirty(result)
            return result

        @staticmethod
        def backward(context: Any, gradient: Any) -> NoReturn:
            raise RuntimeError(
                "numbacoll's calls have no gradient, and this backward pass goes through a tensor that one "
                "of them has written; give the call detached tensors, or make it in the forward of your own "
                "torch.autograd.Function"
            )

    return NumbacollCall


@callback
def _mark(result: Any, sources: Any) -> None:
    """Note in autograd's graph that a result came from these sources.

    A tensor that is updated from the same ones again and again gets one node, and not a chain.
    """
    base = result if result._base is None else result._base
    is_parameter = base.requires_grad and base.is_leaf
    if is_parameter or result.is_inference() or not (result.is_floating_point() or result.is_complex()):
        return
    others = [source for source in sources if source is not result]
    origins = {id(origin): origin for origin in (source.grad_fn or source for source in others)}
    if hasattr(node := result.grad_fn, "origins") and origins.keys() <= node.origins.keys():
        return
    _dead_end().apply(result, *others)
    if hasattr(node := result.grad_fn, "__dict__"):
        node.origins = origins


@inline
def _is_true(tensor: Buffer, name: PyObject) -> bool:
    answer = py.get_attribute(tensor.given, name)
    py.decref(answer)
    return answer == py.TRUE


@inline
def _sources_of(arena: Arena, tensors: int, result: Buffer) -> PyObject:
    """List the tensors that need gradients, of those that a result depends on.

    A pytree's leaf has its own.
    """
    sources, tensor = adopt(arena, py.new_list(0)), Buffer(tensors)
    if result.origin:
        if result.origin.needs_grad or result.needs_grad:
            py.append(sources, result.origin.given if result.origin.needs_grad else result.given)
        return sources
    while tensor:
        if tensor.needs_grad:
            py.append(sources, tensor.given)
        tensor = Buffer(tensor.next_tensor)
    return sources


@compiled
def _mark_results(arena: Arena, tensors: int) -> None:
    """Do so unless gradients are off. A parameter is only updated."""
    tensor = Buffer(tensors)
    while tensor:
        if tensor.is_written and not (tensor.needs_grad and _is_true(tensor, _IS_LEAF)):
            if (
                adopt(arena, py.call_object(kind_of(tensor.given).is_grad_enabled, py.Objects(0), 0))
                != py.TRUE
            ):
                return
            sources = _sources_of(arena, tensors, tensor)
            if py.list_size(sources):
                _mark(tensor.given, sources)
        tensor = Buffer(tensor.next_tensor)


@compiled
def note_call(arena: Arena, tensors: int, has_graph: bool) -> None:
    """Tell autograd of a call on those tensors. Without `has_graph`, it only raises their versions."""
    written, needs_grad, tensor = adopt(arena, py.new_list(0)), False, Buffer(tensors)
    while tensor:
        tensor.needs_grad = has_graph and not tensor.is_new and _is_true(tensor, _REQUIRES_GRAD)
        needs_grad |= tensor.needs_grad
        if tensor.is_written and not tensor.is_new:
            py.append(written, tensor.given)
        tensor = Buffer(tensor.next_tensor)
    if needs_grad:
        _mark_results(arena, tensors)
    if py.list_size(written):
        py.decref(py.call_with(kind_of(Buffer(tensors).given).increment_version, written))
