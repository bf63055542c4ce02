"""rewrite-onnx --inputs."""

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from convpack._cli.rewrite_onnx import app
from support.graphs import Graph

IMAGE, ROWS = np.ones((2, 8, 5, 7), np.float32), np.array([0, 1], np.int64)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """With a model that runs on no input that verification could guess."""
    g = Graph(image=["n", 8, "h", "w"])
    g.inputs.append(g.info("rows", [2], np.int64))
    y = g.MatMul(g.Flatten(g.conv("image", 8, 1)), g.normal(35, 2))
    onnx.save(g.model(g.Gather(y, "rows")), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def archives(folder):
    np.savez("named.npz", rows=ROWS, image=IMAGE)
    np.savez_compressed("in_order.npz", IMAGE.astype(np.float64), ROWS.astype(np.int32))
    return ["named.npz", "in_order.npz"]


def arrays_by_name(folder):
    np.save("rows.npy", ROWS), np.save("image.npy", IMAGE)
    return ["rows.npy", "image.npy"]


def arrays_in_order(folder):
    np.save("a.npy", IMAGE), np.save("b.npy", ROWS)
    return ["a.npy", "b.npy"] * 2


def tensors(folder):
    (data := folder / "data" / "test_data_set_0").mkdir(parents=True)
    for index, array in enumerate((IMAGE, ROWS)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), data / f"input_{index}.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(ROWS), data / "output_0.pb")
    return [data, data.parent, *sorted(data.glob("input_*"))]


@pytest.mark.parametrize("files", [archives, arrays_by_name, arrays_in_order, tensors])
def test_the_whole_model_is_verified_on_them(folder, files):
    assert "not the whole model" in run("model.onnx").stderr
    result = run("--inputs", *files(folder), "model.onnx", "--precision", "fp16")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "moves the outputs by" in result.stdout


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": IMAGE}, "lacks an input: input 'rows' needs int64 [2]"),
        (
            {"image": IMAGE[0], "rows": ROWS},
            "holds float32 [8, 5, 7], but input 'image' needs float32 [n,8,h,w]",
        ),
        ({"image": IMAGE.astype(np.uint8), "rows": ROWS}, "but input 'image' needs float32"),
        ({"image": IMAGE, "rows": ROWS / 2}, "but input 'rows' needs int64"),
        ({"picture": IMAGE}, "holds 'picture', but the model's inputs are 'image', 'rows'"),
        ({"image": IMAGE[..., 1:], "rows": ROWS}, "the original cannot be run on --inputs"),
        ({"image": np.array([None])}, "is not an .npz, .npy or .pb file of numbers"),
        ({}, "it is empty"),
    ],
)
def test_a_file_that_does_not_fit(folder, arrays, message):
    np.savez("data.npz", **arrays)
    result = run("model.onnx", "--inputs", "data.npz")
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and message in line and ".cc" not in line
    assert not (folder / "model.convpack.onnx").exists()


@pytest.mark.parametrize("name", ["data.npz", "data.npy", "data.pb", "data.png"])
@pytest.mark.parametrize("content", [None, b"", b"\x89PNG\r\n\x1a\n"])
def test_a_file_that_holds_no_data(folder, name, content):
    if content is not None:
        (folder / name).write_bytes(content)
    result = run("model.onnx", "--inputs", name)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and name in line and "fault of its own" not in line


def test_the_data_is_never_overwritten_or_ignored(folder):
    file = archives(folder)[0]
    assert "would overwrite" in run("model.onnx", "--inputs", file, "-o", file).stderr
    assert "--no-verify turns off" in run("model.onnx", "--inputs", file, "--no-verify").stderr
