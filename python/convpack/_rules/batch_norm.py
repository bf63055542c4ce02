"""A norm that no convolution absorbed.

BatchNormalization -> epilogue   =>   BatchNormAct
"""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators.base import channels_first
from convpack._operators.batch_norm import BatchNormAct
from convpack._passes.carriers import follows_fused_node
from convpack._rules.affine import norm_affine
from convpack._rules.epilogue import Epilogue
from convpack._rules.match import Allowed, Match, image_input, require_float, require_rank


def match_batch_norm(node: ir.Node, allowed: Allowed) -> Match:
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
