"""Dataflows written by hand, for tests that need no torch."""

from initwatch.analysis.graph import Graph
from initwatch.dataflow import Dataflow, Node, Weight

WIDTH = 64


class Sketch:
    """Each method adds a node and returns its index."""

    def __init__(self):
        self.nodes, self.weights = [], {}
        self.x = self.add("input", "input")

    def add(self, kind, operation, *inputs, **fields):
        measured = {"layer": "", "size": 512, "samples": 8, "mean": 0.0, "rms": 1.0, "signal": 1.0, "grad_norm": 1.0}
        self.nodes.append(Node(len(self.nodes), kind, operation, inputs=inputs, **measured | fields))
        return len(self.nodes) - 1

    def dense(self, name, source, gain=1.0, weight=None, **fields):
        std = gain / WIDTH**0.5
        facts = {"fan_in": WIDTH, "fan_out": WIDTH, "row_correlation": (0.0, WIDTH) if gain else None} | (weight or {})
        self.weights[name] = Weight(name, name, "matrix", (WIDTH, WIDTH), 0.0, std, -3 * std, 3 * std, **facts)
        return self.add("dense", "linear", source, layer=name, weights=(name,), **fields)

    def relu(self, source, **fields):
        return self.add("activation", "relu", source, **fields)

    def sum(self, *sources, **fields):
        return self.add("sum", "add", *sources, **fields)

    def graph(self):
        return Graph(Dataflow(tuple(self.nodes), self.weights, frozenset({"", *self.weights})))


def stack(gains, **weights):
    """ReLU layers named "0", "1" and so on, then a head. `weights` gives facts to layers, as `_0={...}`."""
    net = Sketch()
    x = net.x
    for index, gain in enumerate(gains):
        x = net.relu(net.dense(str(index), x, gain, weights.get(f"_{index}")))
    net.dense("head", x)
    return net.graph()
