"""Model files as people have them, and the places that results are written to."""

import bz2
import gzip
import lzma
import subprocess
import sys
import tarfile

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import convpack
from convpack import ConvpackError, _files
from support.graphs import Graph, assert_close, ints, random_feeds, small_network
from support.sessions import quiet_options, stock_session


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def one_conv(after=lambda g, y: y):
    g = Graph(x=[1, 8, 4, 4])
    y = after(g, g.conv("x", 8, 8, name="stem"))
    return g.model(g.info(y, [1, 8, 4, 4]))


def rewritten_alike(path):
    model, (result, report) = onnx.load(path), convpack.rewrite(path)
    assert report.fused
    feeds = random_feeds(model)
    (y, *rest), (want, *others) = (stock_session(m).run(None, feeds) for m in (result, model))
    assert_close([y], [want], 1e-5)
    assert [array.tolist() for array in rest] == [array.tolist() for array in others]
    return result


def sparse(indices, shape=(1, 8, 4, 4)):
    values = numpy_helper.from_array(np.array([3, -2], np.float32), "sparse")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)


@pytest.mark.parametrize(
    "indices", [[5, 70], [[0, 0, 1, 1], [0, 4, 1, 2]]], ids=["flat", "by axis"]
)
@pytest.mark.parametrize("as_node", [False, True])
def test_a_sparse_tensor(path, indices, as_node):
    model = one_conv(lambda g, y: g.Add(y, "sparse"))
    if as_node:
        node = helper.make_node("Constant", [], ["sparse"], sparse_value=sparse(indices))
        model.graph.node.insert(0, node)
    else:
        model.graph.sparse_initializer.append(sparse(indices))
    onnx.save(model, path)
    rewritten_alike(path)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (sparse([5, 128]), "do not fit"),
        (sparse([-1, 5]), "do not fit"),
        (sparse([0, 1], [2**40]), "exceed"),
    ],
)
def test_a_bad_sparse_tensor(path, tensor, message):
    model = one_conv()
    model.graph.sparse_initializer.append(tensor)
    onnx.save(model, path)
    with pytest.raises(ConvpackError, match=message):
        _files.load(path)


@pytest.mark.parametrize(
    "value",
    [
        {"value_string": "猫"},
        {"value_strings": ["café", ""]},
        {"value": numpy_helper.from_array(np.array([["naïve", "犬"]], object))},
    ],
    ids=lambda value: next(iter(value)),
)
def test_labels_beyond_ascii(path, value):
    model = one_conv()
    model.graph.node.append(helper.make_node("Constant", [], ["labels"], **value))
    model.graph.node.append(helper.make_node("Identity", ["labels"], ["names"]))
    model.graph.output.append(helper.make_tensor_value_info("names", TensorProto.STRING, None))
    onnx.save(model, path)
    rewritten_alike(path)


def in_latin1(model):
    return model.SerializeToString().replace(b"cafZ", b"caf\xe9")


def test_text_in_latin1(path):
    model = one_conv(lambda g, y: g.Relu(g.Neg(y, name="cafZ")))
    model.doc_string = model.graph.node[0].doc_string = model.graph.initializer[0].doc_string = (
        "cafZ"
    )
    helper.set_model_props(model, {"author": "cafZ"})
    path.write_bytes(in_latin1(model))
    result = rewritten_alike(path)
    assert result.doc_string == result.metadata_props[0].value == "café"


def test_an_output_is_not_renamed(path):
    path.write_bytes(in_latin1(one_conv(lambda g, y: g.Neg(y, name="cafZ"))))
    with pytest.raises(ConvpackError, match="of an input or output is not UTF-8"):
        _files.load(path)


def test_denotations_are_kept(path):
    model = one_conv()
    for value in (*model.graph.input, *model.graph.output):
        value.type.denotation = "IMAGE"
        value.type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    onnx.save(model, path)
    result = rewritten_alike(path)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)


def test_data_beside_the_target_of_a_linked_model(path, tmp_path):
    (store := tmp_path / "store").mkdir()
    onnx.save(small_network(), store / "real.onnx", save_as_external_data=True, location="weights")
    path.symlink_to("store/real.onnx")
    model = _files.load(path)
    assert _files.external_files(model) == {store / "weights"}
    assert ir.to_proto(model).graph.initializer == small_network().graph.initializer


def as_ort(path):
    options = quiet_options()
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(one_conv().SerializeToString(), options, ["CPUExecutionProvider"])


def as_tar(path):
    onnx.save(one_conv(), inner := path.with_name("inner.onnx"))
    with tarfile.open(path, "w") as archive:
        archive.add(inner, inner.name)


def compressed(module):
    return lambda path: path.write_bytes(module.compress(one_conv().SerializeToString()))


def as_text(kind):
    return lambda path: onnx.save(one_conv(), path, kind)


FORMATS = {
    "own .ort format": as_ort,
    "tar archive": as_tar,
    "gzip": compressed(gzip),
    "bzip2": compressed(bz2),
    "xz": compressed(lzma),
    "web page": lambda path: path.write_text("\n<!DOCTYPE html><title>Sign in</title>"),
    **{f"format='{kind}'": as_text(kind) for kind in ("onnxtxt", "textproto", "json")},
}


@pytest.mark.parametrize("message", FORMATS)
def test_another_format_is_named(path, message):
    FORMATS[message](path)
    with pytest.raises(ConvpackError, match=message):
        _files.load(path)


def test_what_is_written_is_what_the_library_would_write(path):
    model = ir.from_proto(small_network())
    arrays = [
        np.arange(24.0).reshape(2, 3, 4).T,
        np.zeros((0, 3), np.float16),
        np.array(True),
        np.broadcast_to(ints(7), (4096,)),
        np.arange(5).astype(ir.DataType.INT4.numpy()),
        np.arange(5).astype(ir.DataType.BFLOAT16.numpy()),
    ]
    tensors = [*(ir.Tensor(a, doc_string="a") for a in arrays), ir.StringTensor(np.array([b"a"]))]
    for index, tensor in enumerate(tensors):
        model.graph.register_initializer(ir.val(f"extra{index}", const_value=tensor))
    _files.write(model, path)
    assert onnx.load(path) == ir.to_proto(model)
    assert ir.to_proto(_files.load(path)).graph.initializer == onnx.load(path).graph.initializer


MEMORY_SCRIPT = """
import re, sys
from pathlib import Path
from convpack import _files

def megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

before = megabytes("VmRSS")
model = _files.load(Path(sys.argv[1]))
held = megabytes("VmRSS")
_files.write(model, Path(sys.argv[1]))
print(held - before, megabytes("VmHWM") - before)
"""


def test_weights_are_held_once(path):
    model = one_conv()
    for name in "ab":
        model.graph.initializer.append(numpy_helper.from_array(np.ones(2**24, np.float32), name))
    onnx.save(model, path)
    printed = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, path], text=True)
    held, peak = (float(number) / 128 for number in printed.split())
    assert held < 1.2 and peak < 2.2


def test_a_linked_output_is_followed_and_keeps_its_mode(path, tmp_path):
    (store := tmp_path / "store").mkdir()
    (real := store / "real.onnx").write_text("old")
    real.chmod(0o640)
    path.symlink_to(real)
    _files.check_target(path, [])
    with _files.atomic(path) as place:
        place.write_text("new")
        _files.data_file(place).write_text("data")
    assert path.is_symlink() and real.read_text() == "new" and list(store.iterdir()) == [real]
    assert _files.data_file(path).read_text() == "data"
    assert {file.stat().st_mode & 0o777 for file in (real, _files.data_file(path))} == {0o640}


def test_a_bad_place_is_named(path, tmp_path):
    path.symlink_to(path.name)
    (tmp_path / "dangling").symlink_to("absent/model.onnx")
    for name, message in [
        (path.name, "Too many levels of symbolic links"),
        ("x" * 300, "File name too long"),
        ("dangling", "there is no folder .*absent"),
    ]:
        with pytest.raises(ConvpackError, match=f"cannot write .*{message}"):
            _files.check_target(tmp_path / name, [])


def test_a_full_temporary_folder_is_named():
    message = r"temporary folder .*No space left.*TMPDIR"
    with pytest.raises(ConvpackError, match=message), _files.scratch() as folder:
        (folder / "model.onnx").symlink_to("/dev/full")
        _files.write(ir.from_proto(small_network()), folder / "model.onnx")
    assert not folder.exists()
