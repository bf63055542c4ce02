"""What a rewrite keeps of a model, and where in it the rewrite reaches."""

import copy

import numpy as np
import onnx
import pytest
from onnx import helper

import convpack
from support.graphs import Graph, assert_same, op_counts, outline, rewritten, small_network, steps

X = [2, 8, 6, 10]


@pytest.mark.parametrize(("opset", "precision"), [(17, "keep"), (17, "fp16"), (11, "bf16")])
def test_the_interface_and_metadata_stay(opset, precision):
    g = Graph(opset, unused=[3], x=["batch", 8, -1, None])
    default = g.constant(np.ones(3))
    g.inputs.append(g.info(default, [3]))
    y = g.conv("x", 8, 8)
    model = g.model(g.conv(y, 8, 8), y)
    model.graph.output[0].CopyFrom(g.info(model.graph.output[0].name, ["batch", 8, "rows", -1]))
    model.graph.output[1].doc_string = model.graph.input[1].doc_string = "described"
    model.graph.output[1].type.denotation = "IMAGE"
    model.graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.doc_string, model.producer_name, model.model_version, model.domain = "doc", "me", 7, "org"
    model.graph.doc_string = "graph"
    helper.set_model_props(model, {"labels": "cat\ndog"})
    before = copy.deepcopy(model)

    result, _ = convpack.rewrite(model, precision=precision)
    assert model == before
    assert len(steps(result, "conv")) == 2
    for field in ("doc_string", "producer_name", "model_version", "domain", "metadata_props"):
        assert getattr(result, field) == getattr(model, field)
    for field in ("input", "output", "name", "doc_string"):
        assert getattr(result.graph, field) == getattr(model.graph, field)
    assert default in {tensor.name for tensor in result.graph.initializer}


def test_ir_3_weights_do_not_become_overridable():
    g = Graph(9, x=X)
    model = g.model(g.conv("x", 8, 8))
    model.ir_version = 3
    model.graph.input.extend(g.info(t.name, t.dims) for t in g.initializers)
    assert [value.name for value in rewritten(model).graph.input] == ["x"]


def test_stale_shapes_are_not_trusted():
    g = Graph(x=[1, 8, 6, 10])
    y = g.conv("x", 8, 8)
    model = onnx.shape_inference.infer_shapes(g.model(g.Reshape(g.Flatten(y), g.Shape(y))))
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    result, _ = convpack.rewrite(model)
    (y,) = convpack.session(result).run(None, {"x": np.ones((3, 8, 6, 10), np.float32)})
    assert y.shape == (3, 8, 6, 10)


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_branches_and_loops(device, precision):
    g = Graph(x=X)
    g.inputs.append(g.info("flag", [], bool))
    y = g.conv("x", 8, 8)
    shared = g.constant(g.normal(8, 8, 1, 1) / 3)

    body = Graph(prefix="body.", state=X)
    body.inputs[:0] = [body.info("i", [], np.int64), body.info("go", [], bool)]
    state = body.Relu(body.Add(body.conv(body.Conv("state", shared), 8, 8), "state"))
    loop = body.graph(body.info(body.Identity("go"), [], bool), state)
    yes, no = Graph(prefix="yes."), Graph(prefix="no.")
    branches = {
        "then_branch": yes.graph(yes.Loop(np.array(3), "", y, body=loop)),
        "else_branch": no.graph(no.Relu(no.norm(no.conv(y, 8, 8), 8))),
    }
    model = g.model(g.Add(g.If("flag", **branches), g.conv(g.Relu(y), 8, 8)))
    model.graph.output[0].CopyFrom(g.info(model.graph.output[0].name, X))
    tolerance = 1e-5 if precision == "keep" else 5e-3
    feeds = {"flag": True}, {"flag": False}
    result = rewritten(model, *feeds, device=device, precision=precision, tolerance=tolerance)
    assert len(steps(result, "conv")) == 5


def loop_body(**states):
    body = Graph(prefix="body.", **states)
    body.inputs[:0] = [body.info("i", [], np.int64), body.info("go", [], bool)]
    return body, body.info(body.Identity("go"), [], bool)


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("declared", [X, None])
def test_a_loop_that_makes_no_turn_keeps_its_shapes(device, precision, declared):
    body, go = loop_body(state=X)
    y = body.conv("state", 8, 8)
    loop = body.graph(go, y, body.info(body.Relu(y), declared))
    g = Graph(x=X)
    g.inputs.append(g.info("turns", [], np.int64))
    last, stacked = g.Loop("turns", "", "x", body=loop, outputs=2)
    model = g.model(g.info(last, X), g.info(stacked, [None] * 5))
    feeds = {"turns": 0}, {"turns": 2}
    tolerance = 1e-5 if precision == "keep" else 5e-3
    result = rewritten(model, *feeds, device=device, precision=precision, tolerance=tolerance)
    assert steps(result, "conv")


@pytest.mark.parametrize("first", [[4], [4, 4]])
def test_a_loops_declared_ranks_are_not_trusted(first):
    """The state has two axes from the first turn, or from the second."""
    body, go = loop_body(state=[4])
    y = body.Add(body.Softmax("state", axis=-1), body.normal(4, 4))
    g = Graph(x=first)
    model = g.model(g.info(g.Loop(np.array(3), "", "x", body=body.graph(go, y)), [4, 4]))
    result, _ = convpack.rewrite(model, rewrite_all=True, verify=False)
    assert_same(model, result)


def test_a_scan_with_a_batch_axis_is_left():
    body = Graph(8, prefix="body.", total=[2], item=[2])
    scan = body.graph(body.info(body.Add("total", "item"), [2]))
    g = Graph(8, first=[3, 2], x=[3, 5, 2])
    model = g.model(g.Scan("", "first", "x", body=scan, num_scan_inputs=1))
    result, report = convpack.rewrite(model, rewrite_all=True, verify=False)
    assert_same(model, result)
    assert not report.regions
    assert "Scan of opset 8" in report.warnings[0]


def test_regions_stay_out_of_a_sequence_map(device):
    body, g = Graph(prefix="body.", item=X), Graph(x=X)
    items = g.SequenceConstruct(g.conv("x", 8, 8), "x")
    mapped = g.SequenceMap(items, body=body.graph(body.conv("item", 8, 8)))
    model = g.model(g.info(g.ConcatFromSequence(mapped, axis=0), [4, *X[1:]]))
    result = rewritten(model, device=device)
    assert (len(steps(result, "conv")), op_counts(result)["Conv"]) == (1, 1)


@pytest.mark.parametrize("opset", [11, 14, 17, 21])
def test_a_models_own_functions_are_seen_through(opset):
    inner = Graph(prefix="f.")
    y = inner.Mul("a", inner.Sigmoid("a"))
    g = Graph(x=X)
    g.nodes.append(helper.make_node("Act", [g.conv("x", 8, 8)], ["y"], domain="mine"))
    model = g.model(g.info("y", X), domains=["mine"])
    model.functions.append(
        helper.make_function(
            "mine", "Act", ["a"], [y], inner.nodes, [helper.make_opsetid("", opset)]
        )
    )
    assert outline(rewritten(model)) == ["conv silu"]


@pytest.mark.parametrize(("op_type", "attributes"), [("Softmax", {}), ("ReduceSum", {"axes": [1]})])
def test_a_function_that_would_change_its_meaning_is_refused(op_type, attributes):
    g = Graph(x=X)
    g.nodes.append(helper.make_node("Old", [g.conv("x", 8, 8)], ["y"], domain="mine"))
    model = g.model(g.info("y"), domains=["mine"])
    body, opsets = (
        [helper.make_node(op_type, "a", "b", **attributes)],
        [helper.make_opsetid("", 11)],
    )
    model.functions.append(helper.make_function("mine", "Old", "a", "b", body, opsets))
    with pytest.raises(convpack.ConvpackError, match="'Old' is in opset 11"):
        convpack.rewrite(model)


def test_an_unknown_operator_is_kept_and_rewritten_around():
    g = Graph(x=X)
    g.nodes.append(helper.make_node("Mystery", [g.conv("x", 8, 8)], ["m"], domain="other"))
    result, report = convpack.rewrite(
        g.model(g.info(g.Relu(g.conv("m", 8, 8)), X), domains=["other"])
    )
    assert outline(result) == ["conv", "Mystery", "conv relu"]
    assert "each new step was verified, but not the whole model" in report.warnings[0]


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
def test_rewriting_again_changes_nothing(precision):
    once, _ = convpack.rewrite(small_network(), precision=precision)
    assert convpack.rewrite(once, precision=precision)[0] == once


@pytest.mark.parametrize(
    "change",
    [
        lambda node: node.attribute.append(helper.make_attribute("novelty", 1)),
        lambda node: setattr(node, "op_type", "Region2_0"),
    ],
)
def test_a_model_from_a_later_release_is_refused(change):
    model, _ = convpack.rewrite(small_network())
    change(model.graph.node[0])
    with pytest.raises(convpack.ConvpackError, match="this release does not know"):
        convpack.rewrite(model)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b" conv ", b" vnoc "),
        (b"x=t0", b"x=t99"),
        (b"shape=16", b"shape=99999"),
        (b"relu", b"ulcr"),
    ],
)
def test_a_damaged_region_is_a_plain_error(old, new):
    model, _ = convpack.rewrite(small_network())
    (text,) = model.graph.node[0].attribute
    text.s = text.s.replace(old, new, 1)
    with pytest.raises(convpack.ConvpackError, match="region 'region' is damaged"):
        convpack.rewrite(model)


def test_each_step_keeps_its_nodes_name_whatever_that_holds():
    g, name = Graph(x=X), 'a "b"\n| t1 = \u00e9\\'
    assert [step.name for step in steps(rewritten(g.model(g.conv("x", 8, 8, name=name))))] == [name]


def test_unsorted_and_unnamed_nodes_and_no_shapes():
    model = small_network()
    nodes = copy.deepcopy(list(model.graph.node)[::-1])
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    for node in model.graph.node:
        node.name = ""
    model.graph.input[0].type.tensor_type.ClearField("shape")
    result, report = convpack.rewrite(model, input_shapes={"x": (1, 3, 9, 9)})
    assert (op_counts(result)["Conv"], report.warnings) == (0, [])
    assert len({node.name for node in report.fused}) == len(report.fused)
    assert_same(model, result, x=(2, 3, 8, 5))


@pytest.mark.parametrize(
    "damage",
    [
        lambda graph: setattr(graph.initializer[0], "raw_data", b"1234"),
        lambda graph: graph.node[0].input.__setitem__(0, graph.node[1].output[0]),
        lambda graph: graph.node[0].input.__setitem__(0, ""),
        lambda graph: graph.node.remove(graph.node[2]),
    ],
)
def test_an_invalid_model_is_a_plain_error(damage):
    model = small_network()
    damage(model.graph)
    with pytest.raises(convpack.ConvpackError, match=r"not (a )?valid ONNX"):
        convpack.rewrite(model)
