"""One change to one tensor. The same object is applied by `fix()` and written out as code."""

from __future__ import annotations

from dataclasses import dataclass, replace

from initwatch.dataflow import Initialiser, Weight


@dataclass(frozen=True)
class Edit:
    weight: Weight
    function: str
    """Its name in torch.nn.init."""
    options: tuple[tuple[str, float | str], ...] = ()
    std: float | None = None
    """Of the values that it draws."""
    action: str | None = None
    """The advice that it amounts to, where it follows a named scheme."""
    blocks: int = 1
    """Draw this many matrices side by side, each by itself."""
    centred: bool = False
    """Make each unit's weights sum to zero, so that an input's mean does not pass."""
    rows: tuple[int, int] | None = None
    """Change only this range of the first axis."""
    around_earlier_rows: bool = False
    """Add the mean of the rows before `rows`."""
    initialiser: Initialiser | None = None
    """Take the values that this gives the tensor, in place of `function`."""
    is_lossless: bool = False
    """It overwrites nothing of worth, even in a trained layer."""

    @property
    def name(self) -> str:
        return self.weight.name

    @property
    def path(self) -> str:
        return self.weight.path or self.weight.name

    @property
    def block_axis(self) -> int:
        return self.weight.unit_axis or 0

    @property
    def input_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.weight.shape)) if axis != self.block_axis)

    @property
    def needs_float_copy(self) -> bool:
        """`orthogonal_` takes neither 16-bit nor channels-last tensors."""
        return self.function == "orthogonal_" and (self.weight.is_narrow or len(self.weight.shape) > 2)


def rounded(value: float) -> float:
    """Three digits, so that the code reads well and does exactly what was applied."""
    return float(f"{value:.3g}")


def normal(weight: Weight, std: float, action: str | None = None, distribution: str = "normal") -> Edit:
    if distribution == "uniform":
        bound = rounded(std * 3**0.5)
        return Edit(weight, "uniform_", (("a", -bound), ("b", bound)), bound / 3**0.5, action)
    return Edit(weight, "normal_", (("std", rounded(std)),), rounded(std), action)


def restored(weight: Weight) -> Edit | None:
    """For a buffer or a frozen parameter, whose right values only its module knows. None if that has no initialiser."""
    if weight.initialiser is None:
        return None
    if weight.role in ("running-mean", "running-variance"):
        return replace(filled(weight, weight.role == "running-variance", "reinitialize"), is_lossless=True)
    return Edit(weight, "", action="reinitialize", initialiser=weight.initialiser, is_lossless=True)


def filled(weight: Weight, value: float, action: str | None = None) -> Edit:
    if value in (0, 1):
        return Edit(weight, "ones_" if value else "zeros_", action=action)
    return Edit(weight, "constant_", (("val", rounded(value)),), action=action)
