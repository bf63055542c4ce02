"""The manual's links lead somewhere, and its examples run."""

import glob
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from typer.testing import CliRunner

from convpack._cli import convpack as convpack_command
from convpack._cli import rewrite_onnx
from support.graphs import Graph, random_feeds, small_network

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
APPS = {"rewrite-onnx": rewrite_onnx.app, "convpack": convpack_command.app}

# They need a GPU, or a program that the tests do not install.
NOT_RUN = ("convpack bench", "convpack run", "from ultralytics")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(
        r"^\| \[.*\]\(docs/(.*)\.md\) \|", PAGES["README"].read_text(), re.MULTILINE
    )
    assert sorted([*listed, "README"]) == sorted(PAGES)


def write_the_readers_files(with_samples):
    onnx.save(model := small_network(), "model.onnx")
    g = Graph(images=["batch", 3, "height", "width"])
    features = g.Relu(g.conv("images", 3, 8, strides=[16, 16]))
    onnx.save(g.model(g.conv(features, 8, 8, 1)), "detector.onnx")
    Path("pictures").mkdir()
    Image.radial_gradient("L").save("pictures/first.jpg")
    if with_samples:
        Path("samples").mkdir()
        np.savez("samples/0.npz", **random_feeds(model, x=(1, 3, 16, 16)))


def run_command(line):
    name, *words = shlex.split(line, comments=True)
    words = [x for word in words for x in glob.glob(word) or [word]]  # noqa: PTH207
    result = CliRunner().invoke(APPS[name], words, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.stderr}"


@pytest.mark.parametrize(
    "name", ["README", "usage", "detector", "serving", "troubleshooting", "quantize-command"]
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_the_readers_files(with_samples=name != "detector")
    variables, count = {}, 0
    for language, text in re.findall(r"```(\w*)\n(.*?)```", PAGES[name].read_text(), re.DOTALL):
        for example in [text] if language else map(str.strip, text.splitlines()):
            if example.startswith(NOT_RUN):
                continue
            if language == "python":
                exec(example, variables)
            elif example.startswith(tuple(APPS)):
                run_command(example)
                count += 1
    assert count
