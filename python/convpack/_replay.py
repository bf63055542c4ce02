"""A session whose `run` replays a CUDA graph.

ONNX Runtime replays a graph on the addresses that it was captured with. So each set of input shapes
gets a graph, and buffers on the GPU, of its own.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime

from convpack._graph import Array

# Each holds its buffers for good. Further shapes run without a graph.
_MOST_GRAPHS = 16
_GRAPH_ID, _NO_GRAPH = "gpu_graph_id", -1


@dataclass(frozen=True)
class _Graph:
    options: Any
    binding: Any
    inputs: dict[str, Any]


def _options_for(graph_id: int) -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry(_GRAPH_ID, str(graph_id))
    return options


class ReplayingSession(onnxruntime.InferenceSession):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._graphs: dict[frozenset[object], _Graph] = {}
        self._lock = threading.Lock()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> Any:
        """Only NumPy arrays are replayed, and only with no `run_options`."""
        has_arrays = all(
            isinstance(x, np.ndarray) and x.size and x.dtype.kind in "biuf"
            for x in input_feed.values()
        )
        names = [output.name for output in self.get_outputs()]
        with self._lock:
            graph = None
            if has_arrays and run_options is None and set(output_names or ()) <= set(names):
                graph = self._graph_for(input_feed)
            if graph is None:
                return self._run_plainly(output_names, input_feed, run_options)
            for name, array in input_feed.items():
                graph.inputs[name].update_inplace(np.require(array, requirements="C"))
            graph.binding.synchronize_inputs()
            self.run_with_iobinding(graph.binding, graph.options)
            results = dict(zip(names, graph.binding.copy_outputs_to_cpu(), strict=True))
        return [results[name] for name in output_names or names]

    def _run_plainly(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], options: Any
    ) -> Any:
        """The caller's options must serve, or their `terminate` would not. They cannot lose an
        entry again, but an empty one means what none does."""
        options = options or onnxruntime.RunOptions()
        try:
            before = options.get_run_config_entry(_GRAPH_ID)
        except RuntimeError:
            before = ""
        options.add_run_config_entry(_GRAPH_ID, str(_NO_GRAPH))
        try:
            return super().run(names, feeds, options)
        finally:
            options.add_run_config_entry(_GRAPH_ID, before)

    def _graph_for(self, feeds: Mapping[str, Array]) -> _Graph | None:
        key = frozenset((name, array.shape, array.dtype) for name, array in feeds.items())
        if key in self._graphs or len(self._graphs) == _MOST_GRAPHS:
            return self._graphs.get(key)
        device = int(self.get_provider_options()["CUDAExecutionProvider"]["device_id"])
        binding, inputs = self.io_binding(), {}
        for name, array in feeds.items():
            inputs[name] = onnxruntime.OrtValue.ortvalue_from_numpy(
                np.require(array, requirements="C"), "cuda", device
            )
            binding.bind_ortvalue_input(name, inputs[name])
        for output in self.get_outputs():
            binding.bind_output(output.name, "cuda", device)
        # Bad input fails here, and not in the middle of a capture.
        self.run_with_iobinding(binding, _options_for(_NO_GRAPH))
        self._graphs[key] = _Graph(_options_for(1 + len(self._graphs)), binding, inputs)
        return self._graphs[key]
