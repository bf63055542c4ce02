import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_quickstart(tmp_path):
    command = [sys.executable, EXAMPLES / "quickstart.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Nodes: 9 before, 5 after" in run.stdout
    assert float(run.stdout.split("at most ")[1].split()[0]) < 1e-3
