"""A softmax or a normalisation over one value, or over the samples of a batch."""

from __future__ import annotations

from initwatch.analysis.axes import has_features, is_leading, origins, sample_axis
from initwatch.analysis.loss import LossGraph
from initwatch.dataflow import Comparison, Node, Span
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import mistake
from initwatch.rules.rule import Rank, Rule

SOFTMAXES = frozenset({"softmax", "log_softmax", "cross_entropy", "logsumexp", "sum"})
"""A sum has a span only if it adds up exponentials."""
NORMS = frozenset({"normalize", "layer_norm", "rms_norm", "group_norm"})

USE_SIGMOID = Advice(
    "change-axis",
    "If it is meant for one output, use a sigmoid or BCEWithLogitsLoss. Otherwise pass the `dim` that has the choices.",
)
REMOVE_NORM = Advice("change-axis", "Remove that normalisation, or apply it to a dimension with several values.")
USE_LAST = Advice("change-axis", "Apply it to each sample's own values, usually with dim=-1.")


def over_one_value(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    spanning = [(node, node.span) for node in loss.live if node.span and _normalises(loss, node)]
    # The first step of a decoder attends to one position, by the same line as the later ones.
    also_wider = {(node.layer, node.source, node.operation) for node, span in spanning if span.width > 1}
    for node, span in spanning:
        is_alone = (node.layer, node.source, node.operation) not in also_wider
        if span.width == 1 and is_alone and (node.operation in NORMS or _is_fed_by_layer(loss, node)):
            effect = "keeps nothing of it but, at most, its sign" if node.operation in NORMS else "is always 1"
            message = f"Wrong axis: {_name(node)} is taken over a single value, so it {effect} and passes no gradient."
            return mistake("wrong-axis", node, message, REMOVE_NORM if node.operation in NORMS else USE_SIGMOID)
    return None


def over_samples(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    for node in loss.live:
        span = node.span
        if (
            span is None
            or not origins(span.along)
            or not has_features((*span.along, *span.beside))
            or not _normalises(loss, node)
        ):
            continue
        if node.operation == "normalize":
            is_wrong = any(sample_axis(layout) in span.along and is_leading(span.along) for layout in loss.predictions)
        else:
            is_wrong = node.operation in SOFTMAXES and any(
                _misses_classes(loss, node, span, *c) for c in loss.comparisons
            )
        if is_wrong:
            across = "samples of the batch" if _has_batch(span) else "positions"
            own = "features" if node.operation in NORMS else "classes"
            message = f"Wrong axis: {_name(node)} is taken across the {span.along[0].size} {across}, not over {own}."
            return mistake("wrong-axis", node, message, USE_LAST)
    return None


def over_one_column(context: RuleContext) -> Finding | None:
    """A ranking loss takes a softmax over a list too, but against targets that add up to 1."""
    loss = context.loss_graph
    for node, target in loss.comparisons:
        softmax = loss.nodes[target.prediction]
        is_compared = node.operation == "binary_cross_entropy" or (node, target) in loss.distances
        if (
            softmax.operation == "softmax"
            and softmax.span
            and is_leading(softmax.span.along)
            and is_compared
            and sum(target.values) > 2
        ):
            message = f"Wrong axis: softmax is taken across the {softmax.span.width} samples of the batch."
            return mistake("wrong-axis", softmax, message, USE_SIGMOID)
    return None


def over_everything(context: RuleContext) -> Finding | None:
    """A set or a graph is rightly normalised as a whole, so this waits for a stall."""
    loss = context.loss_graph
    samples = origins(axis for layout in loss.predictions if (axis := sample_axis(layout)) and is_leading([axis]))
    for node in loss.live:
        span = node.span
        if span and _normalises(loss, node) and samples & origins(span.along) and not origins(span.beside):
            message = f"Wrong axis: {_name(node)} is taken across the batch, so each sample depends on the others."
            return mistake("wrong-axis", node, message, USE_LAST)
    return None


def _misses_classes(loss: LossGraph, softmax: Node, span: Span, node: Node, comparison: Comparison) -> bool:
    """The loss takes a layer's units for classes, and no softmax on the way was over them."""
    above = loss.tail_above(node)
    if softmax not in above or any(
        other.span and has_features(other.span.along) for other in above if other != softmax
    ):
        return False
    layout = comparison.layout
    if not origins(span.along) <= origins(axis for axes in layout for axis in axes) or len(layout) < 2:
        return False
    if _has_batch(span):
        return any(map(has_features, layout))
    return (
        comparison.is_index
        and not has_features(span.along)
        and node is not softmax
        and has_features(layout[1 if "loss" in node.operation else -1])
    )


def _has_batch(span: Span) -> bool:
    return is_leading(span.along[:1])


def _normalises(loss: LossGraph, node: Node) -> bool:
    if node.operation == "sum":
        return any("div" in other.operation or other.operation == "log" for other in loss.graph.consumers[node.index])
    return node.operation in SOFTMAXES or node.operation in NORMS


def _is_fed_by_layer(loss: LossGraph, node: Node) -> bool:
    """Unlike attention to one key or the choice of one expert, where a weight of 1 is right."""
    while node.inputs and (node := loss.nodes[node.inputs[0]]).kind != "dense":
        if node.kind not in ("scale", "activation") and node.operation not in ("exp", "masked_fill"):
            return False
    return node.kind == "dense"


def _name(node: Node) -> str:
    names = {"cross_entropy": "the softmax in cross_entropy", "sum": "a softmax", "logsumexp": "a softmax"}
    return names.get(node.operation, node.operation)


RULES = (
    Rule("wrong-axis", over_one_value, "traced", Rank.MISTAKE + 20),
    Rule("wrong-axis", over_samples, "traced", Rank.MISTAKE + 21),
    Rule("wrong-axis", over_one_column, "traced", Rank.MISTAKE + 22),
    Rule("wrong-axis", over_everything, "suspect", Rank.SUSPECT + 40, leads_to=("stall",)),
)
