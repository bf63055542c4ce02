import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_quickstart(tmp_path):
    command = [sys.executable, EXAMPLES / "quickstart.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Nodes: 9 before, 5 after" in run.stdout
    assert float(run.stdout.split("at most ")[1].split()[0]) < 1e-3


@pytest.mark.gpu
def test_training_on_digits(tmp_path):
    script = EXAMPLES / "train_digits.py"
    printed = subprocess.run(
        [sys.executable, script, tmp_path], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    print(printed)
    assert float(re.search(r"held-out images: (.*)%", printed)[1]) > 95
    assert "ConvBiasAct ShiftConv ShiftConv ShiftConv" in printed and "450 of 450" in printed
