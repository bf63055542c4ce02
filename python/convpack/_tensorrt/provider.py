"""Lets ONNX Runtime's TensorRT provider run the plugins in a model for `--target tensorrt`."""

import importlib
import os
from pathlib import Path

import onnx_ir as ir

from convpack import _files, _library
from convpack._errors import ConvpackError
from convpack._rewriter.format import nodes

NAME = "TensorrtExecutionProvider"

# The provider offers each plugin in TensorRT's registry as an operator of this domain.
_DOMAIN = "trt.plugins"


def prepared(model: str | os.PathLike[str] | bytes) -> str | os.PathLike[str] | bytes:
    """The model to give a session. One without plugins comes back as it is."""
    source = model if isinstance(model, bytes) else Path(model)
    # Any other model may be one that only ONNX Runtime reads.
    if b"plugin_namespace" not in (source.read_bytes() if isinstance(source, Path) else source):
        return model
    loaded = _files.from_path_or_bytes(source)
    if not (plugins := list(filter(nodes.is_plugin, loaded.graph.all_nodes()))):
        return model
    _load_library()
    for node in plugins:
        node.domain = _DOMAIN
    loaded.opset_imports[_DOMAIN] = 1
    return ir.to_proto(loaded).SerializeToString()


def _load_library() -> None:
    """Through TensorRT's own bindings, since the registry's layout differs between releases."""
    try:
        registry = importlib.import_module("tensorrt").get_plugin_registry()
    except ImportError as error:
        raise ConvpackError(
            f"TensorRT cannot be imported ({error}): install convpack's extra 'tensorrt'"
        ) from error
    is_loaded = registry.get_creator(nodes.OPERATOR, str(nodes.DOMAIN_VERSION), nodes.DOMAIN)
    if not is_loaded and not registry.load_library(_library.library_path()):
        raise ConvpackError(f"TensorRT cannot load {_library.library_path()}")
