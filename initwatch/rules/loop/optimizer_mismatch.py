"""An optimizer that holds other parameters than the model's."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.records import StepRecord
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_listed
from initwatch.rules.rule import Rank, Rule

REBUILD = Advice(
    "rebuild-optimizer",
    "Make the optimizer last, after the model has been built, copied, wrapped or given a new head.",
    "optimizer = type(optimizer)(model.parameters(), lr=optimizer.defaults['lr'])",
)


def not_updated(record: StepRecord) -> tuple[str, ...]:
    """Layers that get a gradient, and that no optimizer holds."""
    outside = record.optimizer.outside if record.optimizer else ()
    return tuple(name for name in outside if name in record.layers and name not in record.without_gradient)


def check(context: RuleContext) -> Finding | None:
    facts, learning = context.record.optimizer, not_updated(context.record)
    # Training only a part of the model, or a prompt outside it, is deliberate: then all that is held gets a gradient.
    if facts is None or not learning or not facts.foreign_params_without_grad:
        return None
    message = (
        f"Wrong optimizer: it holds {facts.foreign_params_without_grad} parameters that are not the model's "
        "and get no gradient, "
        f"while nothing updates {layers_listed(learning)}."
    )
    evidence = {"idle_parameters": facts.foreign_params_without_grad, "layers_not_updated": len(learning)}
    return Finding("optimizer-mismatch", "error", "code", message, learning, evidence=evidence, advice=(REBUILD,))


RULES = (Rule("optimizer-mismatch", check, "detailed", Rank.MISTAKE + 10, leads_to=("stall",)),)
