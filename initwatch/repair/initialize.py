"""`initialize()`: redraw a whole model by a scheme."""

from __future__ import annotations

from typing import Any

from torch import nn

from initwatch.analysis.graph import Graph
from initwatch.capture.model.index import Patterns
from initwatch.dataflow import DRAWN_ROLES
from initwatch.planning.code import code_for
from initwatch.planning.schemes import SCHEMES, Schemes, Style
from initwatch.preflight import Preflight
from initwatch.repair import explain
from initwatch.repair.apply import Editor, common_seed, is_replicated
from initwatch.repair.result import Repair
from initwatch.rules.options import RulesOption


def initialize(
    model: nn.Module,
    run: Any,
    scheme: str = "auto",
    *,
    distribution: str = "normal",
    mode: str = "fan_in",
    include: Patterns = None,
    exclude: Patterns = None,
    rules: RulesOption = None,
) -> Repair:
    """Redraw every trainable matrix by `scheme`, with the gain of the activation that follows it."""
    choices = {"scheme": SCHEMES, "distribution": ("normal", "uniform"), "mode": ("fan_in", "fan_out")}
    for (argument, allowed), value in zip(choices.items(), (scheme, distribution, mode), strict=True):
        if value not in allowed:
            raise ValueError(f"{argument} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    preflight = Preflight(model, run, None, include, exclude, rules, is_replicated(model))
    record = preflight.measure()
    if record.dataflow is None:
        return explain.unseen(preflight.judge(record))
    graph = Graph(record.dataflow)
    schemes = Schemes(graph, Style(scheme, distribution, mode))
    matrices = (w for w in graph.weights.values() if w.role in DRAWN_ROLES and w.trainable)
    edits = list(schemes.with_companions(schemes.edit(w) for w in matrices if w.layer in graph.selected))
    editor = Editor(preflight)
    try:
        # Ranks are often seeded apart, and must still draw the same weights.
        is_spread = is_replicated(model) or preflight.model_index.is_sharded()
        editor.apply(edits, common_seed(preflight) if is_spread else None)
        after = preflight.judge(preflight.measure())
    except BaseException:
        editor.restore()
        raise
    message = f"Initialised {len(editor.changed)} tensors by the scheme {scheme!r}."
    return Repair(message, preflight.judge(record), after, editor.changed, (), code_for(edits), _restore=editor.restore)
