"""Rules that join new nodes into one, once their layouts are settled. They change nothing.

Their operators take 16-bit types only. docs/performance.md has what each of them gains.
"""

from collections.abc import Callable

import onnx_ir as ir

from convpack._merges import chains, inputs
from convpack._merges.layer import Layer
from convpack._rules.match import Allowed, Match

Merge = Callable[[Layer, Allowed], Match | None]
"""It gets the last of the nodes to join."""

# In order of preference, where two would take the same node.
MERGES: dict[str, Merge] = {
    "stem with its pool": chains.stem_with_pool,
    "squeeze-and-excite": chains.squeeze_excite,
    "inverted residual": chains.inverted_residual,
    "depthwise with the 1x1 after it": chains.separable_conv,
    "depthwise with the 1x1 before it": chains.expanded_depthwise,
    "gate in the loads": inputs.gate,
    "norm in the loads": inputs.norm,
    "concat in the loads": inputs.concat,
    "projection shortcut": inputs.shortcut,
}


def try_merge(merge: Merge, node: ir.Node, allowed: Allowed) -> Match | None:
    layer = Layer.of(node, allowed)
    return None if layer is None else merge(layer, allowed)
