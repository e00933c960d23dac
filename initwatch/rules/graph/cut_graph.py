"""Trainable layers, or terms of the loss, that the gradient never reaches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from initwatch.analysis.graph import Graph
from initwatch.analysis.loss import LossGraph, carries_gradient
from initwatch.dataflow import WEIGHTED_KINDS, Node, Place
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import is_alone, mistake
from initwatch.rules.phrases import layer, layers_listed, layers_of
from initwatch.rules.rule import Rank, Rule

STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide", "floordiv"})
CUT_NAMES = {
    **{name: f".{name}()" for name in ("detach", "item", "tolist", "numpy", "long", "int")},
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq", "ne"), "a comparison with a threshold"),
    **dict.fromkeys(("normal", "multinomial", "bernoulli"), "a sample that is drawn without rsample()"),
    "data": ".data",
    "rewrap": "a Variable() or a Parameter() around the result",
    "tensor": "torch.tensor()",
}
RECONNECT = Advice(
    "reconnect-graph",
    "Stay with differentiable operations on tensors from the weights to the loss: no .detach(), .data, .item(), "
    ".numpy(), torch.tensor(x) or argmax. Freeze layers that are meant to stay as they are with requires_grad_(False).",
)
STRAIGHT_THROUGH = Advice(
    "reconnect-graph",
    "Leave it out of the loss, or pass the gradient straight through it.",
    "x = x + (x.round() - x).detach()",
)
REPARAMETRISE = Advice(
    "reconnect-graph", "Draw it with rsample(), or by hand.", "z = mean + std * torch.randn_like(std)"
)
UNFREEZE = Advice("reconnect-graph", "Unfreeze them, or load the trained weights that they were meant to have.")
NOT_REENTRANT = Advice(
    "reconnect-graph",
    "Pass use_reentrant=False to checkpoint, or make its input require a gradient, as transformers' "
    "enable_input_require_grads() does.",
)


def without_gradient(context: RuleContext) -> Finding | None:
    loss, starved = context.loss_graph, _starved(context)
    used = {node.index for node in loss.used}
    if inside := [n for n in starved if n.in_custom_function and not n.differentiable and n.index in used]:
        reason = "They run in a reentrant checkpoint, or a custom function, and none of its inputs requires a gradient."
        return _finding(inside, inside[0], reason, NOT_REENTRANT)
    nodes = [node for node in starved if node.tracks_gradient]
    if not loss.graph.blocks(nodes):
        nodes = _feeding_live_layers(loss, nodes) if is_alone(context) else []
    if not nodes:
        return None
    cuts = [node for node in loss.below(nodes, loss.nodes) if node.is_cut]
    on_way = [node for node in cuts if node.index in used] or cuts[-1:]
    place = next((node.cut_weight for node in nodes if node.cut_weight), None) or next(iter(on_way), None)
    if place is not None:
        return _finding(nodes, place, f"It stops at {_name(place)}.", RECONNECT)
    last = (loss.below(nodes, loss.nodes) or nodes)[-1]  # `Variable()` and its like go unseen
    return _finding(nodes, last, f"The graph ends after {last.operation}.", RECONNECT)


def zero_slope(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    steps = [node for node in loss.nodes if _is_flat_step(loss, node)]
    if not steps or (not loss.graph.blocks(steps) and any(head.grad_norm != 0 for head in loss.heads or steps)):
        return None
    where = layer(steps[0].layer)
    message = f"Cut in the graph: {steps[0].operation} in {where} has zero slope, so no gradient gets past it."
    return mistake("cut-graph", steps[0], message, STRAIGHT_THROUGH)


def constant_term(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    is_loss = all(root.size == 1 for root in loss.roots)
    for total in (node for node in loss.additive if node.kind == "sum" and is_loss):
        cuts = (_cut_of_term(loss, term) for term in loss.inputs_of(total) if not term.differentiable)
        if place := (total.cut_weight if total.size == 1 else None) or next(filter(None, cuts), None):
            message = (
                f"Cut in the graph: a term of the loss gives no gradient, as it goes through {_name(place)}. "
                "It changes the value of the loss, and nothing that the model learns."
            )
            return mistake("cut-graph", place, message, RECONNECT)
    return None


def under_no_grad(context: RuleContext) -> Finding | None:
    """It is how a pretrained trunk is frozen. An untrained one that the optimizer holds is meant to learn."""
    graph, optimizer = context.graph, context.record.optimizer
    nodes = [node for node in _starved(context) if not (node.tracks_gradient or node.in_custom_function)]
    if optimizer is None or optimizer.count > 1 or not _is_untrained_trunk(graph, nodes):
        return None
    return _finding(nodes, nodes[0], "They run under no_grad, and have not been trained.", RECONNECT)


def at_sample(context: RuleContext) -> Finding | None:
    """A KL term gives the encoder of a VAE some gradient, so its weights do not show the cut."""
    loss = context.loss_graph
    samples = [n for n in loss.used if n.operation == "normal" and any(a.differentiable for a in loss.inputs_of(n))]
    # A policy gradient scores its sample with log_prob, which subtracts the mean from it.
    scored = [n for n in samples if any("sub" in user.operation for user in loss.graph.consumers[n.index])]
    if scored or not is_alone(context) or not (samples := _feeding_live_layers(loss, samples)):
        return None
    message = (
        f"Cut in the graph: later layers are fed {_name(samples[0])}, so their gradient never reaches the layers that "
        "gave its mean and spread."
    )
    return mistake("cut-graph", samples[0], message, REPARAMETRISE)


def at_each_time_step(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    for uses in loss.graph.loops.values():
        steps = loss.nodes[uses[0].index : uses[-1].index]
        cuts = [node for node in steps if node.is_cut and node.operation in ("detach", "data")]
        if len(cuts) >= len(uses) - 1 and uses[0].tracks_gradient and [n for n in uses if n.grad_norm] == uses[-1:]:
            message = (
                f"Cut in the graph: the state goes through {_name(cuts[-1])} at every time step, so the gradient "
                f"reaches only the last of the {len(uses)}, and nothing is learnt about the earlier ones."
            )
            return mistake("cut-graph", cuts[-1], message, RECONNECT)
    return None


def on_trunk(context: RuleContext) -> Finding | None:
    """Random features and truncated gradients can be meant, so this waits for a stall."""
    loss = context.loss_graph
    graph = loss.graph
    frozen = [node for node in loss.used if node.kind in WEIGHTED_KINDS and not carries_gradient(node)]
    if _is_untrained_trunk(graph, frozen):
        reason = "They are frozen, by requires_grad or no_grad, and have not been trained."
        return _finding(frozen, frozen[0], reason, UNFREEZE)
    cuts = [node for node in loss.used if node.is_cut and node.rms is not None]
    if not _feeding_live_layers(loss, cuts) or not (graph.blocks(cuts) or graph.loops):
        return None
    message = f"Cut in the graph: the gradient of the later layers stops at {_name(cuts[0])}, and never gets back."
    return mistake("cut-graph", cuts[0], message, RECONNECT)


def _is_untrained_trunk(graph: Graph, nodes: Sequence[Node]) -> bool:
    is_trained = any(weight.trained for node in nodes for weight in graph.weights_of(node))
    return graph.is_fresh(nodes) and not is_trained and graph.blocks(nodes)


def _starved(context: RuleContext) -> list[Node]:
    """The nodes of trainable layers that got no gradient, but for those that no optimizer is meant to train."""
    record = context.record
    graph, unheld = context.loss_graph.graph, set(record.optimizer.outside if record.optimizer else ())
    names = set(record.without_gradient) - unheld
    always_cut = {name for name, uses in graph.uses.items() if all(use.cut_weight for use in uses)}
    always_cut = {
        name for name in always_cut if graph.weights[name].trainable and graph.weights[name].layer not in unheld
    }
    return [
        node for node in graph.nodes if node.weights and (node.layer in names or always_cut.intersection(node.weights))
    ]


def _feeding_live_layers(loss: LossGraph, nodes: Sequence[Node]) -> list[Node]:
    """Those that a layer in training builds on, unlike a teacher, which makes targets, and a codebook."""
    if not nodes:
        return []
    feeding = {node.index for node in loss.above(n for n in loss.live if n.kind in WEIGHTED_KINDS and n.grad_norm)}
    used = {node.index for node in loss.used}
    is_fed = [n.index in feeding or (n.cut_weight is not None and n.index in used) for n in nodes]
    return [
        node
        for node, fed in zip(nodes, is_fed, strict=True)
        if fed and node.kind not in ("embedding", "scale", "sum", "norm")
    ]


def _cut_of_term(loss: LossGraph, term: Node) -> Node | None:
    """Unless it only moves the value of another term, or puts back what was taken out of one to keep it stable."""
    constants = [node for node in loss.above([term], lambda node: not node.differentiable) if not node.differentiable]
    cuts = [node for node in constants if node.is_cut]
    additive, live = {node.index for node in loss.additive if node.kind == "sum"}, {node.index for node in loss.live}
    users = {user.index for node in constants if node.kind != "input" for user in loss.graph.consumers[node.index]}
    sources = {node.index for cut in cuts for node in loss.tail_above(cut)}
    repeats_term = any(node.index in sources and node.size == term.size for node in loss.additive)
    return None if not cuts or repeats_term or not (users & live) <= additive else cuts[0]


def _is_flat_step(loss: LossGraph, node: Node) -> bool:
    is_step = node.operation in STEP_FUNCTIONS and bool(node.grad_norm) and loss.graph.depth[node.index] > 0
    return is_step and loss.nodes[node.inputs[0]].grad_norm == 0


def _name(place: Node | Place) -> str:
    is_untracked = isinstance(place, Node) and not place.tracks_gradient
    return CUT_NAMES.get(place.operation, f"{place.operation}, under no_grad" if is_untracked else place.operation)


def _finding(nodes: Sequence[Node], place: Node | Place, reason: str, advice: Advice) -> Finding:
    layers = layers_of(nodes)
    message = (
        f"Cut in the graph: no gradient reaches {layers_listed(layers[::-1])}, though the output depends on "
        f"the weights there. {reason}"
    )
    return replace(mistake("cut-graph", place, message, advice, layers=len(layers)), layers=layers)


RULES = (
    Rule("cut-graph", zero_slope, "traced", Rank.MISTAKE + 10, leads_to=("stall",)),
    Rule("cut-graph", without_gradient, "traced", Rank.MISTAKE + 90, leads_to=("stall",)),
    Rule("cut-graph", constant_term, "traced", Rank.MISTAKE + 91, leads_to=("stall",)),
    Rule("cut-graph", under_no_grad, "start", Rank.MISTAKE + 92, leads_to=("stall",)),
    Rule("cut-graph", at_sample, "traced", Rank.MISTAKE + 93, leads_to=("stall",)),
    Rule("cut-graph", at_each_time_step, "traced", Rank.MISTAKE + 94, leads_to=("stall",)),
    Rule("cut-graph", on_trunk, "suspect", Rank.SUSPECT + 25, leads_to=("stall",)),
)
