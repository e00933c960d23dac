"""Walks the autograd graph, and listens for gradients on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, TypeVar

from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.guard import Guard

Subject = TypeVar("Subject")

UNWIND_EVERY = 31
"""A prime, so that it does not fall into step with the operations of a recurrent cell."""
_touched = count()


def node_of(tensor: Tensor) -> Any:
    """`tensor.grad_fn`, for code that asks it of many tensors in one graph."""
    return _safe_to_free(tensor.grad_fn)


def nodes_above(roots: Iterable[Any], descend: Callable[[Any], bool] = lambda node: True) -> Iterator[Any]:
    """The given nodes and those that a backward pass would run after them, nearest first.

    The walk does not go past a node for which `descend`, asked once the node has been yielded, is false.
    """
    found = dict.fromkeys(root for root in roots if root is not None)
    pending = list(found)
    for node in pending:
        yield node
        for above, _ in node.next_functions if descend(node) else ():
            if above is not None and above not in found:
                found[above] = None
                pending.append(_safe_to_free(above))


def leaves(roots: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from `roots` would give a gradient to."""
    return [node.variable for node in nodes_above(map(node_of, roots)) if hasattr(node, "variable")]


def _safe_to_free(node: Any) -> Any:
    """Keep a long graph from overflowing the C stack when it is freed.

    torch frees nodes in a loop, but recursively once Python has seen them. Python in turn puts off freeing containers
    that are nested too deeply. So every now and then, a node is made to hold its parents in a tuple.
    """
    if node is not None and not next(_touched) % UNWIND_EVERY:
        node.metadata["initwatch.parents"] = node.next_functions
    return node


def on_gradient(
    guard: Guard,
    tensor: Tensor,
    callback: Callable[[Subject, Tensor], object],
    subject: Subject,
    sources: Sequence[Any] = (),
) -> None:
    """Call back with `subject` and the gradient of `tensor` as it is now, whatever is done to it in place later.

    `sources` are the arguments that it was computed from.
    """
    base = compat.base(tensor)
    if base is None or base.grad_fn is None or base.numel() != tensor.numel():
        _on_node(guard, tensor, callback, subject)
    elif not any(s is base or (isinstance(s, Tensor) and compat.base(s) is base) for s in sources):
        # A change in place drops a view's own node from the graph. Nothing else uses this base, so it can stand in.
        _on_node(guard, base, callback, subject)
    else:
        # Others may use the base too, so it is only the second choice.
        def once(answered: list[int], gradient: Tensor) -> None:
            if answered[0] != compat.backward_id():
                answered[0] = compat.backward_id()
                callback(subject, gradient)

        latest_pass = [-1]
        _on_node(guard, tensor, once, latest_pass)
        _on_node(guard, base, once, latest_pass)


def on_edge(
    guard: Guard, node: Any, slot: int, callback: Callable[[Subject, Tensor], object], subject: Subject, *, sent: bool
) -> None:
    """Call back with the gradient that `node` receives in `slot` or, with `sent`, that it sends on from there."""
    (node.register_hook if sent else node.register_prehook)(_Hook(guard, callback, subject, slot))


def _on_node(guard: Guard, tensor: Tensor, callback: Callable[[Subject, Tensor], object], subject: Subject) -> None:
    node = node_of(tensor)
    if node is not None:
        node.register_prehook(_Hook(guard, callback, subject, tensor.output_nr))


class _Hook:
    """One object where a closure would be five: thousands of layers' hooks set off Python's garbage collector."""

    __slots__ = ("callback", "guard", "slot", "subject")

    def __init__(self, guard: Guard, callback: Callable[[Any, Tensor], object], subject: Any, slot: int) -> None:
        self.guard, self.callback, self.subject, self.slot = guard, callback, subject, slot

    def __call__(self, gradients: Sequence[Tensor | None], received: Any = None) -> None:
        gradient = gradients[self.slot]
        if gradient is not None:
            self.guard.run(self.callback, self.subject, gradient)
