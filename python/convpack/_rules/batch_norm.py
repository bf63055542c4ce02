"""A norm that no convolution absorbed.

BatchNormalization -> epilogue   =>   BatchNormAct, or TrainingBatchNorm
"""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators.base import channels_first
from convpack._operators.batch_norm import BatchNormAct, TrainingBatchNorm
from convpack._passes.carriers import follows_fused_node
from convpack._rules.affine import Affine, norm_affine
from convpack._rules.epilogue import Epilogue
from convpack._rules.match import (
    Allowed,
    Match,
    Unsupported,
    image_input,
    require_constant,
    require_float,
    require_rank,
)


def match_batch_norm(node: ir.Node, allowed: Allowed) -> Match:
    if _graph.attribute(node, "training_mode", 0):
        return _match_training(node, allowed)
    affine = norm_affine(node)
    x = image_input(node)
    require_float(x.dtype)
    rank, channels = require_rank(_graph.rank(x), 2, 3, 4), int(np.size(affine.scale))
    epilogue = Epilogue(node, channels_first(rank), channels, affine, allowed)
    is_alone = len(epilogue.nodes) == 1 and not follows_fused_node(x)
    return Match(
        BatchNormAct(channels=channels, **epilogue.fields()),
        epilogue.nodes,
        x,
        [epilogue.table()],
        epilogue.residual,
        "there is nothing to fuse it with" if is_alone else None,
    )


def _match_training(node: ir.Node, allowed: Allowed) -> Match:
    x = image_input(node)
    require_float(x.dtype)
    rank = require_rank(_graph.rank(x), 2, 3, 4)
    gamma, beta = (
        require_constant(node, index, "scale and bias").astype(np.float64) for index in (1, 2)
    )
    if gamma.ndim != 1 or gamma.shape != beta.shape:
        raise Unsupported("its scale and bias are not one for each channel")
    epilogue = Epilogue(node, channels_first(rank), len(gamma), Affine(gamma, beta), allowed)
    operator = TrainingBatchNorm(
        channels=len(gamma),
        epsilon=float(_graph.attribute(node, "epsilon", 1e-5)),
        **epilogue.fields(),
    )
    is_kept = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    no_gain = "the model reads its running statistics, for which it must stay" if is_kept else None
    return Match(operator, epilogue.nodes, x, [epilogue.table()], epilogue.residual, no_gain)
