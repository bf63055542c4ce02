"""The process in which TensorRT runs. It takes a job as JSON, and reports in lines of JSON.

A process of its own, because TensorRT-RTX's parser needs a library search path that can only be
set at start-up, and aborts when it is not content. It imports nothing of convpack.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any, NoReturn

PREFIX = "convpack-worker: "


def report(**message: str) -> None:
    print(PREFIX + json.dumps(message), flush=True)


def fail(message: str) -> NoReturn:
    report(error=message)
    sys.exit(1)


def make_logger(trt: Any, errors: list[str]) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    return Logger()


def make_monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            report(progress=name)

        def phase_finish(self, name: str) -> None:
            pass

        def step_complete(self, name: str, step: int) -> bool:
            return True

    return Monitor()


def parse(parser: Any, path: str, errors: list[str]) -> None:
    if parser.parse_from_file(path):
        return
    if parser.num_errors == 0:
        fail(f"TensorRT cannot read the model: {errors[0] if errors else 'it gives no reason'}")
    first = parser.get_error(0)
    reason = first.desc().rsplit('&& "', 1)[-1].strip('"')
    if "Plugin not found" in reason:
        reason = "it has no such operator or plugin"
    place = (
        f"node {first.node_name()!r} ({first.node_operator()})"
        if first.node() >= 0
        else "the model"
    )
    fail(f"TensorRT cannot take {place}: {reason}")


def build(job: dict[str, Any]) -> None:
    try:
        trt = importlib.import_module(job["package"])
    except ImportError as error:
        fail(f"{job['package']} cannot be imported: {error}")
    errors: list[str] = []
    logger, monitor = make_logger(trt, errors), make_monitor(trt)
    builder = trt.Builder(logger)
    if job["library"] and not trt.get_plugin_registry().load_library(job["library"]):
        fail(f"TensorRT cannot load {job['library']}: {' '.join(errors)}")
    # The model's types decide the precision. From TensorRT 11 on there is no other way.
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    parser = trt.OnnxParser(network, logger)  # It owns the weights until the build ends.
    parse(parser, job["model"], errors)

    config = builder.create_builder_config()
    config.progress_monitor = monitor
    if job["profile"]:
        profile = builder.create_optimization_profile()
        for name, shapes in job["profile"].items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
    cache_path = Path(job["timing_cache"])
    cache = config.create_timing_cache(cache_path.read_bytes() if cache_path.exists() else b"")
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
        report(warning="the timing cache is damaged or from another GPU, so it starts afresh")
        errors.clear()
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, ignore_mismatch=False)

    engine = builder.build_serialized_network(network, config)
    if engine is None:
        fail(f"TensorRT cannot build the engine: {errors[0] if errors else 'it gives no reason'}")
    Path(job["engine"]).write_bytes(engine)
    Path(job["new_timing_cache"]).write_bytes(cache.serialize())


if __name__ == "__main__":
    try:
        build(json.loads(sys.argv[1]))
    except Exception as problem:
        fail(f"TensorRT failed: {problem}")
