"""Inputs from the user's own files."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from convpack import _graph
from convpack._errors import ConvpackError, first_line
from convpack._graph import Array
from convpack._rewriter.verify.feeds import required_inputs

_TEST_DATA = re.compile(r"input_([0-9]+)\.pb")


def read_inputs(model: ir.Model, paths: Sequence[Path]) -> list[dict[str, Array]]:
    """An .npz file or a folder of ONNX test data is one run. Other files hold one input each."""
    names = [value.name or "" for value in required_inputs(model)]
    runs: list[dict[str, tuple[Path, Array]]] = []
    loose: dict[str, tuple[Path, Array]] = {}
    for path in paths:
        try:
            if path.is_dir():
                runs += [_test_data(folder, names) for folder in _data_sets(path)]
            elif path.suffix == ".npz":
                runs.append(_archive(path, names))
            else:
                name, array = _tensor(path)
                if name not in names:
                    name = next((n for n in names if n not in loose), name)
                loose[name] = path, array
        except OSError as error:
            raise ConvpackError(f"cannot read {path}: {error.strerror or error}") from error
        except (ValueError, TypeError, EOFError, DecodeError, zipfile.BadZipFile) as error:
            raise ConvpackError(
                f"{path} is not an .npz, .npy or .pb file of numbers ({first_line(error, 80)})"
            ) from error
        if loose and loose.keys() >= set(names):
            runs.append(loose)
            loose = {}
    return [_fitted(model, run) for run in [*runs, *filter(None, [loose])]]


def _data_sets(folder: Path) -> Iterator[Path]:
    yield from sorted(folder.glob("test_data_set_*")) or [folder]


def _test_data(folder: Path, names: list[str]) -> dict[str, tuple[Path, Array]]:
    run = {}
    for path in sorted(folder.iterdir()):
        if found := _TEST_DATA.fullmatch(path.name):
            name, array = _tensor(path)
            is_positional = name not in names and int(found[1]) < len(names)
            run[names[int(found[1])] if is_positional else name] = path, array
    if not run:
        raise ConvpackError(f"{folder} holds no ONNX test data, such as input_0.pb")
    return run


def _archive(path: Path, names: list[str]) -> dict[str, tuple[Path, Array]]:
    unnamed = {f"arr_{index}": name for index, name in enumerate(names)}
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if not archive.files:
            raise ValueError("it is empty")
        return {
            key if key in names else unnamed.get(key, key): (path, archive[key]) for key in archive
        }


def _tensor(path: Path) -> tuple[str, Array]:
    if path.suffix == ".pb":
        tensor = onnx.load_tensor(path)
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError("it has external data")
        return tensor.name or path.stem, onnx.numpy_helper.to_array(tensor)
    with path.open("rb") as file:
        return path.stem, np.lib.format.read_array(file)


def _fitted(model: ir.Model, run: dict[str, tuple[Path, Array]]) -> dict[str, Array]:
    inputs = {value.name or "": value for value in model.graph.inputs}
    feeds = {}
    for name, (path, array) in run.items():
        if name not in inputs:
            known = ", ".join(map(repr, inputs))
            raise ConvpackError(f"{path} holds {name!r}, but the model's inputs are {known}")
        value, dtype = inputs[name], inputs[name].dtype
        sizes = _graph.static_dims(value) if value.shape is not None else [None] * array.ndim
        fits = len(sizes) == array.ndim and all(
            size in (None, given) for size, given in zip(sizes, array.shape, strict=True)
        )
        if dtype is None or not fits or not _converts(array, dtype):
            raise ConvpackError(
                f"{path} holds {array.dtype} {list(array.shape)}, but {_needs(value)}"
            )
        feeds[name] = array if dtype == ir.DataType.STRING else array.astype(dtype.numpy())
    for value in required_inputs(model):
        if value.name not in feeds:
            raise ConvpackError(f"{next(iter(run.values()))[0]} lacks an input: {_needs(value)}")
    return feeds


def _converts(array: Array, dtype: ir.DataType) -> bool:
    """Floats may be of another width, and integers too if they keep their values."""
    if dtype == ir.DataType.STRING or array.dtype == dtype.numpy():
        return dtype != ir.DataType.STRING or array.dtype.kind in "OU"
    if dtype.is_floating_point():
        return array.dtype.kind == "f"
    return array.dtype.kind in "iu" and np.array_equal(array.astype(dtype.numpy()), array)


def _needs(value: ir.Value) -> str:
    dtype = "a tensor" if value.dtype is None else value.dtype.numpy()
    shape = "of any shape" if value.shape is None else value.shape
    return f"input {value.name!r} needs {dtype} {shape}"
