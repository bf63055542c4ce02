"""Trained models on real pictures. scripts/fetch_test_models.py fills the folder."""

import copy
import functools
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image
from scipy import ndimage, special

import convpack
from convpack._rewriter.verify.compare import allowed_drift, relative_error
from support.graphs import assert_close, op_counts
from support.quantizer import exact_result, quantized
from support.sessions import library_session, quiet_options, stock_session

FOLDER = Path(os.environ.get("CONVPACK_TEST_MODELS", "build/test-models"))

# Left, top, right and bottom of three lines of text in page.png.
LINES = [(4, 10, 296, 38), (4, 46, 200, 66), (4, 64, 200, 84)]


IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CATS, ESPRESSO = range(281, 286), 967
COCO_CAT, COCO_CUP, COCO_NOTHING = 17, 47, 91


def original_of(name):
    if not (FOLDER / f"{name}.onnx").exists():
        pytest.skip(f"run scripts/fetch_test_models.py {FOLDER}")
    return onnx.load(FOLDER / f"{name}.onnx")


def batch_of(pictures, size, mean, deviation):
    pixels = [np.asarray(picture().convert("RGB").resize(size)) / 255 for picture in pictures]
    return ((np.stack(pixels) - mean) / deviation).transpose(0, 3, 1, 2).astype(np.float32)


@functools.cache
def load(name, precision):
    original = original_of(name)
    rewritten, _ = convpack.rewrite(original, precision=precision)
    assert not {"Conv", "BatchNormalization", "LayerNormalization"} & op_counts(rewritten).keys()
    return original, rewritten


def stock_on_gpu(original, rewritten, precision):
    """Sessions without the library. Converting a whole model to fp16 can overflow, so the
    rewrite's own functions stand beside that."""
    models = [original]
    if precision == "fp16":
        models = [convert_float_to_float16(copy.deepcopy(original), keep_io_types=True), rewritten]
    providers = ["CUDAExecutionProvider"]
    return [
        onnxruntime.InferenceSession(m.SerializeToString(), quiet_options(), providers)
        for m in models
    ]


@pytest.fixture(
    params=["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("fp32", "tf32", "fp16"))]
)
def run_both(request):
    """Gives the original's result on the CPU and the rewrite's, once they are seen to be close.

    Any further outputs follow, as pairs. `used` picks the part of a result that counts.
    """
    mode = request.param
    precision = "fp16" if mode == "fp16" else "keep"

    def run(name, pictures, size, mean=0.5, deviation=0.5, used=lambda want: ...):
        original, rewritten = load(name, precision)
        x = batch_of(pictures, size, mean, deviation)
        want, *more_wanted = stock_session(original).run(None, {"x": x})
        if mode == "cpu":  # On the functions: the plain CPU kernels would take minutes.
            ours = stock_session(rewritten)
        else:
            ours = library_session(rewritten, "cuda", use_tf32=int(mode != "fp32"))
        got, *more = ours.run(None, {"x": x})

        # A network drifts by itself at a low precision, so the stock runtime sets the measure.
        stock, part = 0.0, used(want)
        if mode in ("tf32", "fp16"):
            results = [
                s.run(None, {"x": x})[0] for s in stock_on_gpu(original, rewritten, precision)
            ]
            stock = min(relative_error(want[part], result[part]) for result in results)
        print(
            f"{name} {size} {mode}: {relative_error(want[part], got[part]):.1e}, stock {stock:.1e}"
        )
        assert_close([got[part]], [want[part]], allowed_drift(stock) if stock else 1e-3)
        return want, got, *zip(more_wanted, more, strict=True)

    return run


def picture(name, box=None, turn=0):
    return lambda: Image.open(FOLDER / name).crop(box).rotate(turn)


@pytest.mark.parametrize(
    ("name", "size", "statistics"),
    [
        ("resnet18", (224, 224), IMAGENET),
        ("resnet18", (331, 257), IMAGENET),
        ("vit_tiny", (224, 224), ()),
    ],
)
def test_a_classifier_names_the_same_things(run_both, name, size, statistics):
    photographs = [picture(f"{name}.png") for name in ("chelsea", "coffee", "astronaut")]
    want, got = run_both(name, photographs, size, *statistics)
    assert got.argmax(1).tolist() == want.argmax(1).tolist()
    assert got[0].argmax() in CATS and got[1].argmax() == ESPRESSO


@pytest.mark.parametrize(
    "form", [{}, {"form": "QOperator", "activations": "QUInt8"}], ids=["qdq", "qoperator"]
)
def test_a_quantized_resnet18_names_the_same_things(device, form):
    original = original_of("resnet18")
    photographs = [
        picture(f"{name}.png", turn=turn)
        for turn in (0, 10)
        for name in ("chelsea", "coffee", "astronaut")
    ]
    feeds = {"x": batch_of(photographs, (224, 224), *IMAGENET)}
    model = quantized(original, [feeds], **form)
    rewritten, report = convpack.rewrite(model, verify=device == "cpu")
    assert sum(step.operator == "QuantizedConv" for step in report.fused) == 20
    ours = stock_session(rewritten) if device == "cpu" else library_session(rewritten, device)
    (want,), (got,) = exact_result(model, feeds), ours.run(None, feeds)
    print(f"quantized resnet18 {form} {device}: {relative_error(want, got):.1e}")
    assert got.argmax(1).tolist() == want.argmax(1).tolist()
    assert got[0].argmax() in CATS and got[1].argmax() == ESPRESSO


def holds_an_object(scores):
    """For each of DETR's queries. The other queries' scores are chaotic, and nobody reads them."""
    return special.softmax(scores, -1)[..., :COCO_NOTHING].max(-1) > 0.9


@pytest.mark.parametrize(("name", "thing"), [("chelsea", COCO_CAT), ("coffee", COCO_CUP)])
def test_a_detector_finds_the_same_objects(run_both, name, thing):
    want, got, (wanted_boxes, boxes), *_ = run_both(
        "detr", [picture(f"{name}.png")], (640, 480), *IMAGENET, used=holds_an_object
    )
    found = holds_an_object(want)
    assert (holds_an_object(got) == found).all()
    assert got[found].argmax(1).tolist() == want[found].argmax(1).tolist()
    assert thing in got[found].argmax(1)
    np.testing.assert_allclose(boxes[found], wanted_boxes[found], atol=1 / 640)


def boxes_of(scores):
    """As PaddleOCR keeps them: at least 3 pixels on each side."""
    found = ndimage.find_objects(ndimage.label(scores.squeeze() > 0.3)[0])
    boxes = [(x.start, y.start, x.stop, y.stop) for y, x in found]
    return [box for box in boxes if min(box[2] - box[0], box[3] - box[1]) >= 3]


@pytest.mark.parametrize("size", [(384, 192), (608, 288)])
def test_ocr_finds_the_same_text(run_both, size):
    want, got = run_both("ocr_detector", [picture("page.png")], size)
    assert 0.05 < (want > 0.3).mean() < 0.6
    assert ((got > 0.3) != (want > 0.3)).mean() < 1e-3
    np.testing.assert_allclose(boxes_of(got), boxes_of(want), atol=1)


@pytest.mark.parametrize("size", [(320, 48), (483, 48)])
def test_ocr_reads_the_same_text(run_both, size):
    want, got = run_both("ocr_recognizer", [picture("page.png", box) for box in LINES], size)
    metadata = load("ocr_recognizer", "keep")[1].metadata_props
    alphabet = [
        "",
        *next(entry.value for entry in metadata if entry.key == "character").splitlines(),
        " ",
    ]

    def read(scores):
        steps = scores.argmax(-1)
        return "".join(alphabet[i] for i in steps[np.diff(steps, prepend=-1) != 0])

    assert [read(line) for line in got] == [read(line) for line in want]
    assert read(got[0]) == "Region-based segmentation"


@pytest.mark.parametrize("size", [(192, 48), (251, 40)])
def test_ocr_sees_the_same_orientation(run_both, size):
    lines = [picture("page.png", LINES[1], turn) for turn in (0, 180)]
    want, got = run_both("ocr_orientation", lines, size)
    assert got.argmax(1).tolist() == want.argmax(1).tolist() == [0, 1]
