# Sourced by the other scripts: `install_convpack EXTRAS` builds convpack into .venv and enters it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

install_convpack() {
  local runtime=cpu other=onnxruntime-gpu
  if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
    runtime=gpu other=onnxruntime
  fi
  if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: convpack needs Python 3.11 or later; set PYTHON to one" >&2
    return 1
  fi
  [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
  source "$root/.venv/bin/activate"
  # The two runtimes overwrite each other's files.
  if pip show --quiet "$other" 2>/dev/null; then
    pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
  fi
  echo "Building convpack for .venv, which takes a few minutes" >&2
  pip install --quiet "$root[$runtime${1:+,$1}]"
}
