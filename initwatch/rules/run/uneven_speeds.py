"""Most of the trunk stands still while another layer learns."""

from __future__ import annotations

from statistics import median

from initwatch.findings import Advice, Finding, Severity
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import FEWEST_IN_A_TREND

EVEN_OUT = Advice(
    "even-out-updates",
    "Check the slow layers' learning rate, and whether their weights are far larger than the others'. An adaptive "
    "optimizer evens out gradients of different sizes.",
)


def check(context: RuleContext) -> Finding | None:
    """A model whose head is learning does train, so this is an alarm only while the loss stays up."""
    graph, record, limits = context.first_graph, context.record, context.limits
    if graph is None or record.step - context.first.step < limits.patience or context.is_pretrained:
        return None
    names = layers_of(node for trunk in graph.trunks for stage in trunk if stage.is_plain for node in stage.weighted)
    speeds = {name: speed for name, stats in record.layers.items() if (speed := stats.update_ratio) is not None}
    trunk = {name: speeds[name] for name in names if name in speeds}
    fastest = max(speeds, key=speeds.__getitem__, default="")
    if len(trunk) < FEWEST_IN_A_TREND or context.is_solved or not speeds[fastest] > limits.small_update:
        return None
    slow = tuple(name for name, speed in trunk.items() if speed * limits.uneven_speeds < speeds[fastest])
    if 2 * len(slow) <= len(trunk):
        return None
    typical = median(trunk.values())
    message = (
        f"Uneven speeds: a step changes {layer(fastest)} by {number(speeds[fastest])} of its size, but {len(slow)} of "
        f"the trunk's {len(trunk)} layers by about {number(typical)}. In effect they are frozen."
    )
    evidence = {"fastest_update_ratio": speeds[fastest], "median_update_ratio": typical}
    severity: Severity = "warning" if context.is_stalled else "info"
    return Finding("uneven-speeds", severity, "unknown", message, slow, evidence=evidence, advice=(EVEN_OUT,))


RULES = (Rule("uneven-speeds", check, "later", Rank.SYMPTOM + 70, symptom_of="stall", leads_to=("stall",)),)
