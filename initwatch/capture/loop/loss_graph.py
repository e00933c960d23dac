"""Reads the autograd graph between the model's last layers and the loss. Nothing is run again."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.autograd_graph import nodes_above
from initwatch.capture.tensors import has_non_finite, is_readable, largest_finite, overflows
from initwatch.records import Origin

MOST_NODES = 96
LAYERS = ("Addmm", "Mm", "Convolution", "CompiledFunction", "Embedding", "AccumulateGrad")
"""How the nodes begin at which the loss function has ended."""
SELECTIONS = frozenset({"gather", "index"})
REGRESSIONS = frozenset({"mse_loss", "smooth_l1_loss", "huber_loss", "pow", "abs"})
RECOMPUTED = frozenset({"log", "log2", "log10", "log1p", "div", "pow", "acos", "asin", "atanh", "logit", "xlogy"})
"""They can leave their domain, and do not keep their result."""
STEEP = frozenset({"sqrt", "acos", "asin", "acosh", "atan2", "std"})


def is_error(roots: Sequence[Tensor]) -> bool:
    """Whether the loss looks like an error against targets, which falls as the model learns.

    The objectives of reinforcement learning do not. They weight each sample by a reward, or fit one action's value.
    """
    nodes = _loss_nodes(roots)
    names = {_operation(node) for node in nodes}
    is_weighted = any(_weights_samples(node) for node in nodes if _operation(node) == "mul")
    return not is_weighted and not (names & SELECTIONS and names & REGRESSIONS)


def steep_operations(roots: Sequence[Tensor]) -> tuple[str, ...]:
    """Those in the loss function whose slope can be infinite where their value is finite."""
    names = []
    for node in _loss_nodes(roots):
        exponent = compat.saved(node, "exponent")
        is_root = isinstance(exponent, float) and 0 < exponent < 1
        names += [_operation(node)] * (_operation(node) in STEEP or is_root)
    return tuple(dict.fromkeys(names))


def first_non_finite(roots: Sequence[Tensor]) -> Origin | None:
    """Where in the loss function a non-finite loss began, given that the model's output was finite."""
    made, takes_constant = None, False
    for node in _loss_nodes(roots):
        name, operands = _operation(node), _saved(node, "self", "other", "target", "log_probs")
        given = [tensor for tensor in operands if not tensor.requires_grad]
        is_masked = any(bool(tensor.isneginf().any()) for tensor in given)
        if any(map(has_non_finite, _saved(node, "target") if is_masked else given)):
            return Origin("batch")
        largest = max(map(largest_finite, operands), default=0.0)
        if overflows(target := max(map(largest_finite, _saved(node, "target")), default=0.0), torch.float32):
            return Origin("targets", largest_operand=target)
        if name.startswith("nll_loss") and any(not bool(count.any()) for count in _saved(node, "total_weight")):
            return Origin("targets")
        if any(map(has_non_finite, operands)):
            takes_constant |= any(_takes_constant(above) for above, _ in node.next_functions)
        elif any(map(has_non_finite, _results(node, name, operands))):
            made = Origin("loss", None, name, largest, overflows(largest, torch.float32))
    # A sum keeps no operands. If nothing above it made the value, it came in with the side that has no gradient.
    return made or (Origin("batch") if takes_constant else None)


def _loss_nodes(roots: Sequence[Tensor]) -> list[Any]:
    """Nearest to the loss first."""
    nodes = nodes_above((root.grad_fn for root in roots), lambda node: not node.name().startswith(LAYERS))
    return [node for node in islice(nodes, MOST_NODES) if "Accumulate" not in node.name()]


def _operation(node: Any) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", node.name().partition("Backward")[0]).lower()


def _saved(node: Any, *names: str) -> list[Tensor]:
    values = (compat.saved(node, name) for name in names)
    return [value for value in values if isinstance(value, Tensor) and is_readable(value)]


def _results(node: Any, name: str, operands: list[Tensor]) -> list[Tensor]:
    if name not in RECOMPUTED or not operands:
        return _saved(node, "result", "result0")
    if name == "div":  # it may keep the divisor alone
        return [divisor.detach().reciprocal() for divisor in _saved(node, "other")]
    second = [value for key in ("other", "exponent") if (value := compat.saved(node, key)) is not None]
    with torch.no_grad():
        return [getattr(torch, name)(operands[0], *second[:1])]


def _weights_samples(product: Any) -> bool:
    """A mask, or a smoothed one-hot target, is no such weight."""
    weights = [tensor for tensor in _saved(product, "self", "other") if not tensor.requires_grad and tensor.numel() > 1]
    is_by_class = (weight.dim() > 1 and bool((weight >= 0).all()) for weight in weights)
    return any(
        not by_class and bool((w * (1 - w)).any() | ~w.any()) for w, by_class in zip(weights, is_by_class, strict=True)
    )


def _takes_constant(node: Any) -> bool:
    is_sum = node is not None and _operation(node) in ("add", "sub", "rsub")
    return is_sum and any(above is None for above, _ in node.next_functions)
