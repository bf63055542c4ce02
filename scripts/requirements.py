"""Print what convpack needs with these extras, so that pip can install it during the build.

python scripts/requirements.py EXTRA...
"""

import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = (line for extra in sys.argv[1:] for line in project["optional-dependencies"][extra])
    print(*project["dependencies"], *extras, sep="\n")
