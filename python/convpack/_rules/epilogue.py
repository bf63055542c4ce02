"""Follows a node's output through all that the shared epilogue can do.

node -> affine* -> [Add residual] -> [activation -> affine*] -> [Add residual]
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._rules.activation import Activation, find_activation
from convpack._rules.affine import Affine, affine_of
from convpack._rules.match import Allowed, next_node


class Epilogue:
    def __init__(
        self, node: ir.Node, layout: str, channels: int, start: Affine, allowed: Allowed
    ) -> None:
        self.nodes = [node]
        self.residual: ir.Value | None = None
        self._layout, self._rank = layout, len(layout)
        self._channels, self._allowed = channels, allowed

        self._before = self._absorb_affines(start)
        self._place = "before" if self._absorb_residual() else "none"
        self._activation = self._absorb_activation()
        self._after = self._absorb_affines(self._activation.after)
        if self._place == "none" and self._absorb_residual():
            self._place = "after"

    def fields(self) -> dict[str, Any]:
        """Those of `WithEpilogue`."""
        return {
            "x_layout": self._layout,
            "y_layout": self._layout,
            "residual_layout": self._layout,
            **self._activation.fields(),
            "residual": self._place,
            "post_affine": int(not self._after.is_identity()),
        }

    def table(self) -> Array:
        affines = [self._before] if self._after.is_identity() else [self._before, self._after]
        return np.array([row for a in affines for row in a.rows(self._channels)], np.float32)

    @property
    def _output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def _absorb_affines(self, affine: Affine) -> Affine:
        while (node := next_node(self._output, self._allowed)) is not None:
            step = affine_of(node, self._output, self._layout, self._channels)
            if step is None or not affine.then(step).fits_fp32():
                break
            affine = affine.then(step)
            self.nodes.append(node)
        return affine

    def _absorb_activation(self) -> Activation:
        found = find_activation(self._output, self._rank, self._allowed)
        if found is None:
            return Activation()
        self.nodes += found[1]
        return found[0]

    def _absorb_residual(self) -> bool:
        node = next_node(self._output, self._allowed)
        if node is None or not _graph.is_standard(node, "Add", "Sum") or len(node.inputs) != 2:
            return False
        other = node.inputs[node.inputs[0] is self._output]
        if other is None or _graph.is_constant(other) or _graph.rank(other) != self._rank:
            return False
        own = _graph.static_dims(self._output) or [None] * self._rank
        own[self._layout.index("C")] = self._channels
        if _graph.may_outgrow(own, other):
            return False
        self.residual = other
        self.nodes.append(node)
        return True
