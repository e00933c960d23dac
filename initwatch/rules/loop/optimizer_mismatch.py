"""An optimizer that holds other parameters than the model's, or that is made anew for every step."""

from __future__ import annotations

from itertools import pairwise

from initwatch.findings import Advice, Finding
from initwatch.records import StepRecord
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_listed
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import FEWEST_IN_A_TREND

REBUILD = Advice(
    "rebuild-optimizer",
    "Make the optimizer last, after the model has been built, copied, wrapped or given a new head.",
    "optimizer = type(optimizer)(model.parameters(), lr=optimizer.defaults['lr'])",
)
MAKE_ONCE = Advice(
    "keep-optimizer", "Make the optimizer once, before the loop. To change its rate, set it in param_groups."
)


def not_updated(record: StepRecord) -> tuple[str, ...]:
    """Layers that get a gradient, and that no optimizer holds."""
    outside = record.optimizer.outside if record.optimizer else ()
    return tuple(name for name in outside if name in record.layers and name not in record.without_gradient)


def check(context: RuleContext) -> Finding | None:
    facts, learning = context.record.optimizer, not_updated(context.record)
    # Training only a part of the model, or a prompt outside it, is deliberate: then all that is held gets a gradient.
    if facts is None or not learning or not (facts.foreign_params_without_grad or facts.holds_only_frozen):
        return None
    held = f"{facts.foreign_params_without_grad} parameters that are not the model's and get no gradient"
    held = "only frozen parameters, as if it was made too early" if facts.holds_only_frozen else held
    message = f"Wrong optimizer: it holds {held}, while nothing updates {layers_listed(learning)}."
    evidence = {"idle_parameters": facts.foreign_params_without_grad, "layers_not_updated": len(learning)}
    source = context.record.loop.lines.get("step")
    return Finding(
        "optimizer-mismatch", "error", "code", message, learning, evidence=evidence, advice=(REBUILD,), source=source
    )


def made_anew(context: RuleContext) -> Finding | None:
    """Federated and meta-learning make one for each task, but take several steps with it."""
    facts, digests = context.optimizer, context.recent[-FEWEST_IN_A_TREND:]
    if facts is None or not (facts.adaptive or facts.momentum) or len(context.opening) < FEWEST_IN_A_TREND:
        return None
    pairs = (*pairwise(context.opening), *pairwise(digests))
    if not all(later.loop.optimizers > earlier.loop.optimizers for earlier, later in pairs):
        return None
    message = (
        "Wrong optimizer: a new one is created for every step, so its state is lost each time. It never builds up any "
        "momentum, or learns the size of the gradients."
    )
    source = context.record.loop.lines.get("step")
    return Finding("optimizer-mismatch", "warning", "code", message, advice=(MAKE_ONCE,), source=source)


RULES = (
    Rule("optimizer-mismatch", check, "detailed", Rank.MISTAKE + 10, leads_to=("stall",)),
    Rule("optimizer-mismatch", made_anew, "later", Rank.LOOP + 2),
)
