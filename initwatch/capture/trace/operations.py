"""What torch's functions do to a signal, and how they use the weights that they are given."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.dataflow import Kind, Role


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names("""
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t transpose permute movedim swapaxes expand
    expand_as contiguous clone detach to type type_as float double half bfloat16 cpu cuda getitem get narrow select
    chunk split split_with_sizes unbind tensor_split requires_grad dropout dropout1d dropout2d dropout3d alpha_dropout
    index_select pack_padded_sequence pad_packed_sequence long int
""")
"""They rearrange, pick or copy values, so the result stands for their first argument."""
DROPOUTS = _names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
IGNORED = _names("""
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty new_full
    new_tensor new backward grad register_hook retain_grad set dim size numel len is_floating_point stride
""")
ESCAPES = _names("item tolist numpy array")
"""They take values out of torch."""
OVER_CLASSES = _names("softmax log_softmax log sub")
"""Indexing their results with a tensor picks each sample's class."""
FROM_PYTHON = _names("tensor as_tensor asarray")
ACTIVATIONS = _names("""
    relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish hardswish softplus glu tanh sigmoid hardsigmoid
    hardtanh softsign sin cos
""")
SPREADS = _names("rsqrt sqrt std norm linalg_norm linalg_vector_norm")
SUMS = _names("add radd iadd sub rsub isub index_add scatter_add")
PRODUCTS = _names("mul rmul imul multiply")
QUOTIENTS = _names("div truediv itruediv idiv divide true_divide")
MATMULS = _names("matmul mm bmm grouped_mm")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
CELLS = _names("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
KEEP_STATISTICS = _names("batch_norm instance_norm")
IN_PLACE_OPERATORS = _names("__iadd__ __isub__ __imul__ __itruediv__ __setitem__")
OPERAND_NAMES = ("input", "other", "mat1", "mat2", "exponent")
GATES = {"lstm": 4, "gru": 3}
_RUNNING = ("running_mean", "running_var")
NORM_ARGUMENTS: dict[str, tuple[str, ...]] = {
    "batch_norm": (*_RUNNING, "weight", "bias"),
    "instance_norm": (*_RUNNING, "weight", "bias"),
    "layer_norm": ("normalized_shape", "weight", "bias"),
    "group_norm": ("num_groups", "weight", "bias"),
    "rms_norm": ("normalized_shape", "weight"),
    "batch_norm_elemt": ("weight", "bias"),
    "normalize": (),
}
NORM_ROLES: dict[str, Role] = {
    "running_mean": "running-mean",
    "running_var": "running-variance",
    "weight": "gain",
    "bias": "bias",
}


@dataclass(slots=True)
class Use:
    """One tensor's part in an operation. Axes are those of the tensor as it was passed."""

    tensor: Any
    role: Role
    fan_in: float = 1
    fan_out: float = 1
    unit_axis: int | None = None
    blocks: int = 1
    padding_row: int | None = None


@dataclass(slots=True)
class Operation:
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    function: Any = None
    tracks_gradient: bool = True
    in_custom_function: bool = False
    kind: Kind = "other"
    uses: list[Use] = field(default_factory=list)
    constant: float | None = None
    channels_first: bool | None = None

    def __post_init__(self) -> None:
        if self.kwargs:  # operands that were passed by name take their usual places
            named = [name for name in OPERAND_NAMES if name in self.kwargs]
            self.args = (*self.args, *(self.kwargs[name] for name in named))
            self.kwargs = {"dim" if k == "axis" else k: value for k, value in self.kwargs.items() if k not in named}

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def numbers(self) -> tuple[float | None, ...]:
        """The first three arguments, with None for each that is not a plain number."""
        low, high = ("min_val", "max_val") if self.name == "hardtanh" else ("min", "max")
        arguments = self.args[0] if self.args else None, self.argument(1, low), self.argument(2, high)
        return tuple([float(a) if type(a) in (int, float) else None for a in arguments])  # type: ignore[arg-type]


def dropped_share(op: Operation) -> float:
    """Of the values, by a dropout that is on. 0 for any other operation."""
    if op.name in DROPOUTS:
        return float(op.argument(1, "p", 0.0)) if op.argument(2, "training", op.kwargs.get("train")) else 0.0
    return float(op.argument(4, "dropout_p", 0.0)) if op.name == "scaled_dot_product_attention" else 0.0


def name_of(function: Callable[..., Any]) -> str:
    return identify(getattr(function, "__name__", ""))[0]


@cache
def identify(function_name: str) -> tuple[str, bool]:
    """A name that is the same for `F.relu`, `torch.relu_` and `Tensor.relu`, and whether it works in place."""
    is_in_place = function_name in IN_PLACE_OPERATORS or (function_name[-1:] == "_" and function_name[-2:] != "__")
    return "item" if function_name == "__float__" else function_name.strip("_"), is_in_place


def is_plain(tensor: Tensor) -> bool:
    """An ordinary dense tensor of any type, which may be empty."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or compat.is_transformed(tensor))
        and (type(tensor) is Tensor or not compat.is_wrapper_subclass(tensor))
    )


def describe(op: Operation, is_weight: Callable[[Any], bool], is_learnt: Callable[[Any], bool]) -> None:
    """Fill in the kind and the uses. `is_weight` tells tensors that are made of the model's own alone.

    `is_learnt` tells those with a parameter in them. A fixed matrix, such as an adjacency or a blur, is no layer.
    """
    name = op.name
    if name in ACTIVATIONS:
        op.kind = "activation"
        if name == "hardtanh" and op.argument(1, "min_val") == 0:  # how nn.ReLU6 is written
            op.name = "relu6"
        if name == "leaky_relu":
            op.constant = float(op.argument(1, "negative_slope", 0.01))
    elif name in NORM_ARGUMENTS:
        op.kind = "norm"
        for position, argument in enumerate(NORM_ARGUMENTS[name], start=1):
            if argument in NORM_ROLES:
                op.uses.append(Use(op.argument(position, argument), NORM_ROLES[argument]))
    elif name in ("embedding", "embedding_bag") and is_weight(table := op.argument(1, "weight")):
        padding = op.argument(2, "padding_idx") if name == "embedding" else op.kwargs.get("padding_idx")
        op.kind, op.uses = "embedding", [Use(table, "embedding", 1, table.shape[-1], padding_row=padding)]
    elif name in RECURRENT or name in CELLS:
        if any(map(is_weight, recurrent_weights(op))):
            _describe_recurrent(op)
    elif name in SUMS:
        op.kind, op.uses = "sum", [Use(a, "shift") for a in op.args]
    elif name in PRODUCTS or name in QUOTIENTS:
        _describe_product(op)
    elif name in SPREADS or (name == "pow" and type(op.args[-1]) is float and abs(op.args[-1]) == 0.5):
        op.kind = "spread"
    elif name == "softmax":
        op.kind = "softmax"
    elif name == "scaled_dot_product_attention":
        op.kind = "attention"
    elif name in ("cat", "concat", "concatenate") and isinstance(parts := op.argument(0, "tensors"), Sequence):
        op.uses = [Use(part, "shift") for part in parts]
    else:
        _describe_dense(op, is_learnt)


def matrix_use(weight: Tensor, blocks: int = 1, role: Role = "matrix") -> Use:
    """A weight stored (out, in), as nn.Linear's is."""
    return Use(weight, role, weight.shape[-1], weight.shape[0] // blocks if weight.dim() > 1 else 1, 0, blocks)


def recurrent_weights(op: Operation) -> list[Tensor]:
    if op.name in CELLS:
        return [tensor for tensor in op.args[2:] if isinstance(tensor, Tensor)]
    return list(op.args[2] if isinstance(op.args[3], bool) else op.args[3])  # a packed input adds an argument


def _describe_recurrent(op: Operation) -> None:
    op.kind, op.channels_first = "recurrent", False
    weights = recurrent_weights(op)
    stacked, matrices = len(weights[0]), 0
    for weight in weights:
        if weight.dim() == 1:
            op.uses.append(Use(weight, "bias"))
        elif len(weight) != stacked:  # an LSTM's projection
            op.uses.append(matrix_use(weight))
        else:
            gates = GATES.get(op.name.removesuffix("_cell"), 1)
            op.uses.append(matrix_use(weight, gates, "recurrent" if matrices % 2 else "matrix"))
            matrices += 1


def _describe_product(op: Operation) -> None:
    op.kind, op.uses = "product", [Use(a, "scale") for a in op.args]
    number = next((a for a in op.args if isinstance(a, int | float)), None)
    if number is not None:
        op.kind = "scale"
        op.constant = 1 / number if op.name in QUOTIENTS and number else float(number)


def _describe_dense(op: Operation, is_weight: Callable[[Any], bool]) -> None:
    use, bias = None, None
    if op.name == "linear":
        use, bias = matrix_use(op.argument(1, "weight")), op.argument(2, "bias")
    elif op.name.startswith("conv") and op.name.endswith("d"):
        use, bias = _convolution_use(op), op.argument(2, "bias")
    elif op.name in MATMULS | {"rmatmul", "addmm", "baddbmm"} and len(op.args) >= 2:
        bias, factors = (op.args[0], op.args[1:3]) if "add" in op.name else (None, op.args[:2])
        left, right = factors[::-1] if op.name == "rmatmul" else factors
        if is_weight(right):
            fans = right.shape[-2:] if right.dim() > 1 else (len(right), 1)
            use = Use(right, "matrix", fans[0], fans[1], right.dim() - 1)
        else:
            use = Use(left, "matrix", left.shape[-1], left.shape[-2] if left.dim() > 1 else 1, max(left.dim() - 2, 0))
    elif op.name == "einsum" and isinstance(op.args[0], str):
        use = _einsum_use(op, is_weight)
    else:
        return
    if use is not None and is_weight(use.tensor):
        op.kind, op.uses, op.channels_first = "dense", [use, Use(bias, "bias")], op.name.startswith("conv")
    else:
        op.kind = "product"


def _convolution_use(op: Operation) -> Use:
    weight, groups = op.argument(1, "weight"), op.argument(6, "groups", 1)
    area = math.prod(weight.shape[2:])
    first, second = weight.shape[0] // groups * area, weight.shape[1] * area
    if "transpose" not in op.name:
        return Use(weight, "matrix", second, first, 0 if groups == 1 else None)
    stride = op.argument(3, "stride", 1)
    # A stride spreads the inputs out, so each output meets only a share of the kernel.
    spread = stride ** (weight.dim() - 2) if isinstance(stride, int) else math.prod(stride)
    return Use(weight, "matrix", first / min(spread, area), second, 1 if groups == 1 else None)


def _einsum_use(op: Operation, is_weight: Callable[[Any], bool]) -> Use | None:
    operands = op.args[1] if isinstance(op.args[1], Sequence) else op.args[1:]
    left, _, result = op.args[0].replace(" ", "").partition("->")
    terms = left.split(",")
    for position, (term, weight) in enumerate(zip(terms, operands, strict=False)):
        if is_weight(weight) and len(term) == weight.dim() and "." not in term:
            others = "".join(terms[:position] + terms[position + 1 :])
            summed = [
                n for letter, n in zip(term, weight.shape, strict=True) if letter not in result and letter in others
            ]
            units = [axis for axis, letter in enumerate(term) if letter not in others]
            fan_out = math.prod(weight.shape[axis] for axis in units)
            return Use(weight, "matrix", math.prod(summed), fan_out, units[0] if len(units) == 1 else None)
    return None
