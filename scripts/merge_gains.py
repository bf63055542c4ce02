"""Time a model's rewrite as a CUDA graph, with all merges and then without each that applies.

python scripts/merge_gains.py MODEL...
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
import onnx_ir as ir

from convpack import _files, _runtime
from convpack._bench.device_run import GRAPH, DeviceRun
from convpack._merges import MERGES
from convpack._rewrite import Options, rewrite_model
from convpack._verify.feeds import random_feeds


def variants(path: Path) -> dict[str, bytes]:
    original = _files.load(path)
    found: dict[str, bytes] = {}
    for name in ("", *MERGES):
        model, _ = rewrite_model(original, Options(verify=False, without_merges=[name]))
        if (data := ir.to_proto(model).SerializeToString()) != found.get(""):
            found[name] = data
    return found


def main(paths: list[Path]) -> None:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        all_variants = list(pool.map(variants, paths))
    _runtime.preload_cuda_libraries()
    for path, found in zip(paths, all_variants, strict=True):
        models = {name: ir.from_proto(onnx.load_from_string(data)) for name, data in found.items()}
        feeds = random_feeds(models[""], {}, open_size=0)
        for name, model in models.items():
            time = DeviceRun(model, feeds, GRAPH, library=True).median_milliseconds(seconds=0.1)
            print(
                f"{path.stem}, {f'without {name}' if name else 'with all'}: {time:.3f} ms",
                flush=True,
            )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main([Path(name) for name in sys.argv[1:]])
