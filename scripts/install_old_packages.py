"""Install the old releases that the tests run on, each in a folder of its own for PYTHONPATH.

python scripts/install_old_packages.py FOLDER
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

# Both ignore a function's overload. Each has wheels only up to that Python.
RUNTIMES = {"1.20.1": (3, 13), "1.24.4": (3, 14)}


def lowest_onnx_packages() -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    bounds = (re.match(r"(onnx[a-z-]*)>=([0-9.]+)", line) for line in project["dependencies"])
    return [f"{found[1]}=={found[2]}" for found in bounds if found]


def install(folder: Path, requirements: list[str]) -> None:
    stamp, text = folder / "requirements.txt", "\n".join([f"# {sys.version}", *requirements])
    if stamp.is_file() and stamp.read_text() == text:
        return
    shutil.rmtree(folder, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", str(folder), *requirements], check=True)
    stamp.write_text(text)


def main(folder: Path) -> None:
    install(folder / "lowest", lowest_onnx_packages())
    for version, newest_python in RUNTIMES.items():
        if sys.version_info[:2] <= newest_python:
            install(folder / f"onnxruntime-{version}", [f"onnxruntime=={version}"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
