"""Time the kinds of layer that the rewriter leaves by default, rewritten and left to cuDNN.

Each sits between two rewritten 1x1 layers, so that leaving it also pays for leaving the region.
"""

import numpy as np
import onnx
import onnx_ir as ir

from convpack._bench import contest
from convpack._rewrite import Options

# Channels, image size and groups of a 3x3 layer, at batch 32 in fp16.
LAYERS = [(96, 56, 32), (58, 28, 58), (111, 28, 1)]

CHAIN = """
<ir_version: 8, opset_import: ["" : 17]>
chain (float16[32, 8, {size}, {size}] x) => (float16[32, 8, {size}, {size}] y) {{
    a = Conv(x, widen)
    b = Relu(a)
    [middle] c = Conv<group = {group}, pads = [1, 1, 1, 1]>(b, weights)
    d = Relu(c)
    y = Conv(d, narrow)
}}
"""


def chain(channels: int, size: int, group: int) -> ir.Model:
    model = onnx.parser.parse_model(CHAIN.format(size=size, group=group))
    for name, shape in (
        ("widen", (channels, 8, 1, 1)),
        ("weights", (channels, channels // group, 3, 3)),
        ("narrow", (8, channels, 1, 1)),
    ):
        array = np.random.default_rng(0).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("float16"), name))
    return ir.from_proto(model)


def microseconds(model: ir.Model, skip: list[str]) -> float:
    options = Options(rewrite_all=True, skip=skip, verify=False)
    entry = contest.enter(model, options, lambda step: None)
    run = contest.prepare(entry, lambda step: None).convpack_graph
    assert run is not None
    return 1000 * run.median_milliseconds()


if __name__ == "__main__":
    for layer in LAYERS:
        ours, left = (microseconds(chain(*layer), skip) for skip in ([], ["middle"]))
        print(f"{layer}: rewritten {ours:.0f} us, left {left:.0f} us", flush=True)
