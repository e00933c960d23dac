"""How much an optimizer's step changes each layer's weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import Tensor

from initwatch.capture.stats.layer_sums import LayerSums
from initwatch.capture.stats.reducer import Number, StatReducer, read_sum
from initwatch.capture.tensors import sample

UPDATE_SAMPLE = 1 << 14
"""A copy of every weight would raise peak memory, so a large one is sampled."""


class Updates:
    """Compares weights before and after the optimizers' steps."""

    def __init__(self, reducer: StatReducer) -> None:
        self._reducer = reducer
        self._before: list[tuple[str, Tensor, Tensor]] = []
        self._squares: dict[str, tuple[list[Number], list[Number]]] = {}
        self._narrow: tuple[list[Number], list[Number]] = ([], [])

    def before(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Takes the weights that are about to change, each with its layer's name."""
        moving = ((name, weight) for name, weight in weights if weight.grad is not None and weight.numel())
        self._before = [(name, weight, sample(weight, UPDATE_SAMPLE).clone()) for name, weight in moving]

    def after(self) -> None:
        before, self._before = self._before, []
        changes = [sample(weight, UPDATE_SAMPLE) - old for _, weight, old in before]
        squares = self._reducer.squares_of_each([old for _, _, old in before] + changes)
        for index, ((name, weight, _), change) in enumerate(zip(before, changes, strict=True)):
            sizes, updates = self._squares.setdefault(name, ([], []))
            sizes.append(squares[index])
            updates.append(squares[len(before) + index])
            if weight.element_size() < 4 and weight.grad is not None and not weight.grad.is_sparse:
                asked = sample(weight.grad, UPDATE_SAMPLE) != 0
                self._narrow[0].append(self._reducer.number((asked & (change == 0)).sum()))
                self._narrow[1].append(self._reducer.number(asked.sum()))

    def fill(self, layer_sums: Mapping[str, LayerSums]) -> None:
        for name, (sizes, updates) in self._squares.items():
            if (sums := layer_sums.get(name)) is not None:
                sums.weight_squares, sums.update_squares = read_sum(sizes), read_sum(updates)

    def rounded_away(self) -> float | None:
        unchanged, asked = map(read_sum, self._narrow)
        return unchanged / asked if asked and unchanged is not None else None
