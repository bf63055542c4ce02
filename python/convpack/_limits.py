"""Limits, far above any real model, past which a model is refused before any work is spent."""

import onnx_ir as ir

from convpack import _graph
from convpack._errors import ConvpackError

MOST_NODES = 500_000
"""With the model's own functions inlined."""

DEEPEST_NESTING = 24
"""Of subgraphs and function calls together."""

LARGEST_FOLDED_CONSTANT = 2**18
"""In elements. Folding keeps a constant of any size, but grows none beyond this."""

MOST_GATHERED = 2**25
"""In all larger constants that are looked up in tables, as the biases of attention are.
Precomputed ones may add up to as much again."""

MOST_HELD, MOST_PRECOMPUTED = 2**26, 2**30
"""In elements of precomputed tensors: at one time, and in all."""

MOST_PRECOMPUTED_PRODUCTS = 10**11


def check_limits(model: ir.Model) -> None:
    sizes: dict[tuple[ir.Function, int], int] = {}

    def size_of(body: ir.Graph | ir.Function, depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise ConvpackError(
                f"the model nests subgraphs or functions deeper than the limit of {DEEPEST_NESTING}"
            )
        total = 0
        for node in body:
            function = model.functions.get(node.op_identifier())
            if function is None or node.domain == "convpack":
                total += 1
            else:
                if (function, depth) not in sizes:
                    sizes[function, depth] = size_of(function, depth + 1)
                total += max(1, sizes[function, depth])
            total += sum(size_of(graph, depth + 1) for graph in _graph.subgraphs(node))
        return total

    if size_of(model.graph, 0) > MOST_NODES:
        raise ConvpackError(f"the model has more than the limit of {MOST_NODES:,} nodes")
