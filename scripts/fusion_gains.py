"""Time a model of one region as a CUDA graph, as planned and then without each fusion that it uses.

python scripts/fusion_gains.py REWRITTEN_MODEL...
"""

import sys
from pathlib import Path

from convpack import _files, _library, _runtime
from convpack._bench.device_run import GRAPH, DeviceRun
from convpack._bench.plans import plans
from convpack._bench.survey import environment
from convpack._rewriter.format.nodes import regions, steps_of
from convpack._rewriter.verify.feeds import random_feeds


def main(path: Path) -> None:
    model = _files.load(path)
    (steps,) = map(steps_of, regions(model))
    feeds = random_feeds(model, {}, open_sizes=[0])

    def measure(without: str) -> float:
        with environment(CONVPACK_WITHOUT=without):
            return DeviceRun(model, feeds, GRAPH, library=True).median_milliseconds(seconds=0.1)

    def plan(without: str) -> object:
        with environment(CONVPACK_WITHOUT=without):
            return plans(steps, [array.shape for array in feeds.values()])[0]["launches"]

    whole = measure("")
    print(f"{path.stem}: {whole:.3f} ms", flush=True)
    for name in (*_library.describe()["fusions"], "overlap", "overwrite", "sweeps"):
        if plan(name) != plan(""):
            print(f"{path.stem}, without {name}: {measure(name) / whole - 1:+.0%}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    _runtime.preload_cuda_libraries()
    for argument in sys.argv[1:]:
        main(Path(argument))
