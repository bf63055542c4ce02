"""Assignments to slices and repeats, as PyTorch's exporters write them and as others might."""

import numpy as np
import onnx
import pytest
import torch

from support.graphs import Graph, ints, is_one_region, op_counts, outline, reasons, rewritten

X = (2, 8, 6, 7)
NOT_A_SLICE = "its indices are not those of a slice"


class Between(torch.nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.first, self.last = middle, *(torch.nn.Conv2d(8, 8, 1) for _ in "ab")

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def exported(middle, folder, dynamo, is_open, opset=None):
    torch.manual_seed(0)
    axes = {0: "n", 2: "h", 3: "w"}
    dims = {axis: torch.export.Dim(name, min=6 if axis else 1) for axis, name in axes.items()}
    sizes = {"dynamic_shapes": (dims,)} if dynamo else {"dynamic_axes": {"x": axes}}
    path, module = folder / "model.onnx", Between(middle).eval()
    options = {"input_names": ["x"], "dynamo": dynamo, "verbose": False, "opset_version": opset}
    torch.onnx.export(module, (torch.randn(X),), path, **options, **sizes if is_open else {})
    return onnx.load(path)


def assigning(index):
    def middle(x):
        y = x.clone()
        y[index] = torch.tanh(x[index])
        return y

    return middle


ALL = slice(None)
MIDDLES = {
    "first channels": assigning((ALL, slice(3))),
    "one channel": assigning((ALL, 5)),
    "all rows but the first": assigning((ALL, ALL, slice(1, None))),
    "last columns": assigning((..., slice(-2, None))),
    "inner box": assigning((ALL, slice(2, 6), slice(1, -1), slice(2, 5))),
    "repeat": lambda x: x.repeat(1, 1, 2, 3),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 2),
    "repeats of an open size": lambda x: x[:, :, :1].repeat_interleave(x.shape[3], 2),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", MIDDLES)
def test_an_export_is_one_region(tmp_path, name, dynamo, is_open):
    model = exported(MIDDLES[name], tmp_path, dynamo, is_open)
    shapes = [X, (1, 8, 9, 6), (3, 8, 3, 4), (1, 8, 2, 3)] if is_open else [X]
    assert is_one_region(rewritten(model, *({"x": shape} for shape in shapes)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [11, 13, 17])
@pytest.mark.parametrize("index", [(slice(1, -1),), (slice(1, -1), ALL, 0), (ALL, 2)], ids=str)
def test_a_slice_may_turn_out_empty_in_any_opset(tmp_path, opset, index):
    model = exported(assigning(index), tmp_path, dynamo=False, is_open=True, opset=opset)
    result = rewritten(model, {"x": X}, {"x": (4, 8, 3, 5)})
    assert ("ScatterND" in op_counts(result)) == (opset < 14 and len(index) == 3)


def scattered(g, indices, **attributes):
    y = g.conv("x", 8, 8)
    return g.model(g.conv(g.ScatterND(y, indices, "u", **attributes), 8, 8))


def grid(*coordinates):
    return np.stack(np.meshgrid(*coordinates, indexing="ij"), -1)


@pytest.mark.parametrize(
    "indices",
    [
        ints([1]),
        ints(-1),
        ints([0], [1]),
        grid([0, 1], [2, 3, 4]),
        grid([1], [-3, -2, -1]),
        grid([0, 1], [-4, -3], [1, 2], [6]),
    ],
    ids=lambda indices: str(indices.shape),
)
def test_constant_coordinates_of_a_box(device, indices):
    g = Graph(x=X, u=[*indices.shape[:-1], *X[indices.shape[-1] :]])
    assert is_one_region(rewritten(scattered(g, indices), device=device))


@pytest.mark.parametrize(
    "indices",
    [
        ints([1], [0]),
        grid([0, 1], [0, 2, 4]),
        grid([0], [-1, 0]),
        grid([0, 1], [2, 3]).transpose(1, 0, 2),
        ints([0, 0], [1, 1]),
    ],
    ids=["backwards", "strided", "around the end", "transposed", "diagonal"],
)
def test_other_coordinates_are_left(indices):
    g = Graph(x=X, u=[*indices.shape[:-1], *X[indices.shape[-1] :]])
    model = scattered(g, indices)
    assert reasons(model) == [NOT_A_SLICE]
    assert op_counts(rewritten(model))["ScatterND"] == 1


def test_a_scatter_that_adds_is_left():
    g = Graph(x=X, u=[1, *X[1:]])
    model = scattered(g, ints([1]), reduction="add")
    assert reasons(model) == ["it combines its updates with what they replace"]


@pytest.mark.parametrize(("shape", "is_slice"), [((2, 3, 6, 7), True), ((2, 3, 5, 7), False)])
def test_elements_along_one_axis(shape, is_slice):
    g = Graph(x=X, u=shape)
    indices = np.broadcast_to(ints(4, 5, 6).reshape(3, 1, 1), shape)
    y = g.ScatterElements(g.conv("x", 8, 8), indices, "u", axis=-3)
    assert is_one_region(rewritten(g.model(g.conv(y, 8, 8)))) == is_slice


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("repeats", [(1, 1, 2, 3), (2, 1, 1, 1), (1, 1, 1, 1)])
def test_a_tile_is_views(device, opset, repeats):
    g = Graph(opset, x=["n", 8, "h", 3])
    y = g.Tile(g.conv("x", 8, 8), ints(*repeats))
    result = rewritten(g.model(y), {"x": (2, 8, 5, 3)}, {"x": (1, 8, 1, 3)}, device=device)
    assert is_one_region(result) and set(outline(result)) <= {"conv", "reshape", "expand"}


def test_a_tile_of_no_repeats_is_left():
    g = Graph(13, x=X)
    model = g.model(g.Tile(g.conv("x", 8, 8), ints(3, 1, 0, 2)))
    assert reasons(model) == ["its result is empty"]
