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
  export CUDAARCHS=${CUDAARCHS:-$(own_architectures)}
  echo "Building convpack for .venv and CUDAARCHS=$CUDAARCHS, which takes some minutes" >&2
  mkdir -p "$root/build"
  local log=$root/build/install.log
  if ! pip install --verbose "$root[$runtime${1:+,$1}]" 2>&1 | tee "$log" | show_progress; then
    tail -n 50 "$log" >&2
    echo "error: convpack could not be installed; $log has the whole output" >&2
    return 1
  fi
}

# Those of this machine's GPUs that the kernels and the compiler support, or else the H100's.
own_architectures() {
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } | sort -u | awk '
    /^[0-9]+\.[0-9]$/ && $1 >= 8 {
      list = list (list ? ";" : "") ($1 > 12.1 ? "90-virtual" : $1 * 10 "-real")
    }
    END { print list ? list : "90-real" }'
}

# pip's stages, and the compiler's count of files.
show_progress() {
  sed --unbuffered -nE 's/^ *((Downloading|Installing collected|\[[ 0-9/%]+\]).{0,90}).*/\1/p' >&2
}
