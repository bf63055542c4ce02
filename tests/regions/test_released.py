"""Regions that a release wrote keep working. Never regenerate or edit the files in released/.

The stored results are those of each node's function, so they owe nothing to the kernels.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest

import convpack
from convpack._rewriter.format.steps import CORES, SIZES, VIEWS
from support.graphs import assert_close, steps
from support.regions import TOLERANCES
from support.sessions import library_session, stock_session

FOLDER = Path(__file__).parents[1] / "released" / "regions"

MODELS = {
    "instructions_v1": TOLERANCES["f32"],
    "steps_f32_v1": TOLERANCES["f32"],
    "steps_f16_v1": TOLERANCES["f16"],
    "steps_bf16_v1": TOLERANCES["bf16"],
    "open_sizes_f16_v1": TOLERANCES["f16"],
    "float8_v1": TOLERANCES["f32"],
    "int4_v1": 2.5 / 255,
    "int8_v1": 2.5 / 255,
    "uint8_v1": 2.5 / 255,
    "int16_v1": 16 / 65535,
}


@pytest.mark.parametrize("rewrites_again", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_stored_region_gives_its_stored_results(device, tmp_path, name, rewrites_again):
    model, arrays = onnx.load(FOLDER / f"{name}.onnx"), np.load(FOLDER / f"{name}.npz")
    feeds = {x.name: arrays[x.name] for x in model.graph.input}
    results = [arrays[y.name] for y in model.graph.output]
    if rewrites_again:
        np.savez(tmp_path / "inputs.npz", **feeds)
        model, _ = convpack.rewrite(model, inputs=tmp_path / "inputs.npz")
    assert_close(stock_session(model).run(None, feeds), results, MODELS[name])
    del model.functions[:]  # So that nothing but a kernel can run the node.
    ours = library_session(model, device, use_tf32=0)
    assert_close(ours.run(None, feeds), results, MODELS[name])


def test_every_kind_of_step_is_in_a_stored_region():
    model = onnx.load(FOLDER / "steps_bf16_v1.onnx")
    assert [kind for kind in (*CORES, *VIEWS, *SIZES) if not steps(model, kind)] == []
