"""Jobs for tests/plugins/host.cc, and the programs that run them."""

import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import onnx_ir as ir

from support.instances import ROOT
from support.native import compile_cxx

BUILD, RUNTIME = 0, 1
FLOAT32, INT32, CHAR, INT64 = 1, 5, 6, 10
LINEAR, HWC8, HWC = 0, 2, 8
ELEMENT_TYPES = {ir.DataType.FLOAT: 0, ir.DataType.FLOAT16: 1, ir.DataType.BFLOAT16: 7}
ELEMENT_TYPES |= {ir.DataType.INT8: 2, ir.DataType.INT32: 3, ir.DataType.UINT8: 5}


def build_host(folder, *flags):
    compile_cxx(*flags, ROOT / "tests/plugins/host.cc", "-o", folder / "host", "-ldl")
    return folder / "host"


def fields_of(operator):
    """As TensorRT's parser passes them: each name gives a type and values."""
    fields = {}
    for name, value in dataclasses.asdict(operator).items():
        if isinstance(value, str):
            fields[name] = CHAR, [*value.encode(), 0]
        else:
            fields[name] = FLOAT32 if isinstance(value, float) else INT32, np.ravel(value).tolist()
    return fields


@dataclasses.dataclass
class Buffer:
    shape: tuple
    dtype: ir.DataType
    format: int
    path: Path

    def _memory(self):
        """NaNs in the shape of the memory, and the view of it that has the tensor's shape."""
        if self.format == LINEAR:
            filler = np.nan if self.dtype.is_floating_point() else 99
            memory = np.full(self.shape, filler, self.dtype.numpy())
            return memory, memory
        n, c, h, w = self.shape
        memory = np.full((n, h, w, c + -c % 8 * (self.format == HWC8)), np.nan, self.dtype.numpy())
        return memory, memory[..., :c].transpose(0, 3, 1, 2)

    def write(self, array):
        memory, view = self._memory()
        view[...] = array
        memory.tofile(self.path)

    def results(self):
        for path in self.path.parent.glob(f"{self.path.name}.*"):
            memory, view = self._memory()
            memory[...] = np.fromfile(path, memory.dtype).reshape(memory.shape)
            yield view.astype(np.float32)

    def words(self):
        sizes = [len(self.shape), *self.shape, self._memory()[0].nbytes]
        return [ELEMENT_TYPES[self.dtype], self.format, *sizes, self.path]


def job(op_type, fields, calls, phase=BUILD):
    words = [op_type, phase, len(fields)]
    for name, (kind, values) in fields.items():
        words += [name, kind, len(values), *values]
    words += [len(calls), len(calls[0])]
    words += [word for call in calls for buffer in call for word in buffer.words()]
    return " ".join(map(str, words))


def run_host(host, library, device, jobs):
    command = [host, library, device]
    return subprocess.run(command, input="\n".join(jobs), capture_output=True, text=True)
