"""Time the kinds of layer that the rewriter leaves by default, and 3-D ones, rewritten and left.

Each sits between two rewritten 1x1 layers, so that leaving it also pays for leaving the region.
"""

import numpy as np
import onnx
import onnx_ir as ir

from convpack._bench import contest
from convpack._rewrite import Options

# The input's shape, the filters and the groups of a layer with three taps on each axis, in fp16.
LAYERS = [
    ((32, 96, 56, 56), 96, 32),
    ((32, 58, 28, 28), 58, 58),
    ((32, 111, 28, 28), 111, 1),
    ((8, 64, 16, 56, 56), 64, 1),
    ((8, 256, 4, 14, 14), 256, 1),
    ((8, 112, 16, 28, 28), 112, 112),
    ((8, 3, 16, 112, 112), 64, 1),
]

CHAIN = """
<ir_version: 8, opset_import: ["" : 17]>
chain (float16{ends} x) => (float16{ends} y) {{
    a = Conv(x, widen)
    b = Relu(a)
    [middle] c = Conv<group = {group}, pads = {pads}>(b, weights)
    d = Relu(c)
    y = Conv(d, narrow)
}}
"""


def chain(x: tuple[int, ...], filters: int, group: int) -> ir.Model:
    (batch, channels), axes = x[:2], len(x) - 2
    model = onnx.parser.parse_model(
        CHAIN.format(ends=[batch, 8, *x[2:]], group=group, pads=[1] * 2 * axes)
    )
    for name, shape in (
        ("widen", (channels, 8, *[1] * axes)),
        ("weights", (filters, channels // group, *[3] * axes)),
        ("narrow", (8, filters, *[1] * axes)),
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
