import importlib.metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from convpack import _library, _runtime
from convpack._cli import common, run
from convpack._cli.bench import bench
from convpack._cli.quantize import quantize
from convpack._cli.summary import print_summary
from convpack._cli.triton_repository import triton_repository
from convpack._rewrite import Options
from convpack._tensorrt import build as tensorrt

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    help="Tools around convpack's GPU operators. To rewrite a model, use rewrite-onnx.",
)


@app.callback()
def options(version: common.VersionOption = False) -> None:
    pass


app.command()(bench)
app.command(cls=common.CommandWithInputs)(quantize)
app.command(context_settings=run.SETTINGS)(run.run)
app.command()(triton_repository)


def _shapes_option(*names: str, help: str) -> Any:
    return typer.Option(*names, metavar="NAME:1x3x224x224,...", help=help)


@app.command(cls=common.CommandWithInputs)
def build_engine(
    model: common.ModelArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, MODEL's stem + .engine.")
    ] = None,
    min_shapes: Annotated[
        list[str] | None, _shapes_option("--min-shapes", "--minShapes", help="The smallest inputs.")
    ] = None,
    opt_shapes: Annotated[
        list[str] | None,
        _shapes_option(
            "--opt-shapes", "--optShapes", "--input-shape", help="The inputs to tune for."
        ),
    ] = None,
    max_shapes: Annotated[
        list[str] | None, _shapes_option("--max-shapes", "--maxShapes", help="The largest inputs.")
    ] = None,
    timing_cache: Annotated[
        Path | None, typer.Option(help="Read, then updated. By default, the output + .timing.")
    ] = None,
    precision: common.PrecisionOption = "keep",
    rewrite_all: common.AllOption = False,
    skip: common.SkipOption = None,
    keep_fp32: common.KeepOption = None,
    inputs: common.InputsOption = None,
    no_verify: common.NoVerifyOption = False,
) -> None:
    """Build a TensorRT engine from MODEL, rewriting it first if it needs that."""
    with common.running() as progress:
        shapes = (
            common.parse_shapes(min_shapes, "--min-shapes"),
            common.parse_shapes(opt_shapes, "--opt-shapes"),
            common.parse_shapes(max_shapes, "--max-shapes"),
        )
        output = output or model.parent / f"{model.stem}.engine"
        options = Options(
            precision,
            rewrite_all,
            skip or (),
            verify=not no_verify,
            keep_fp32=keep_fp32 or (),
            inputs=inputs or (),
        )
        report = tensorrt.build(model, output, shapes, timing_cache, options, progress)
    print_summary(report, output)


@app.command()
def info() -> None:
    """Say what is installed, where models will run, and what to do about a gap."""
    with common.running():
        library = _library.describe()
        packages = _runtime.installed_packages()
        cuda = library["driver_cuda"]
        gpus = [f"{gpu['name']} (sm_{gpu['capability']})" for gpu in library["gpus"]]
        rows = {
            "convpack": importlib.metadata.version("convpack"),
            "Library": _library.library_path(),
            "Operators": ", ".join(library["operators"]),
            "Runtime": ", ".join(f"{name} {version}" for name, version in packages.items()),
            "TensorRT": tensorrt.installed_package() or "",
            "Driver": f"for CUDA {cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
            "GPUs": ", ".join(gpus),
            "Models run": _where_models_run(),
        }
        if clash := _runtime.package_clash():
            rows["Warning"] = clash
    for label, text in rows.items():
        print(f"{label + ':':<12}{text or 'none'}")


def _where_models_run() -> str:
    if not _runtime.is_installed():
        package = _runtime.gpu_requirement() if _library.describe()["gpus"] else "onnxruntime"
        return f"nowhere yet, though rewriting works: pip install {package}"
    gap = _runtime.gpu_gap()
    if gap is None:
        return "on the GPU, with convpack's kernels"
    return f"on standard operators, with no speed-up, because {gap}"
