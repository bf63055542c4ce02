# Sourced by the other scripts, to build convpack into .venv.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# `install_convpack COMMAND...` enters .venv, and runs the command while the library compiles.
install_convpack() {
  enter_venv
  export CUDAARCHS=${CUDAARCHS:-$(own_architectures)}
  echo "Building convpack for .venv and CUDAARCHS=$CUDAARCHS, which takes some minutes" >&2
  local wheels=$root/build/wheel log=$root/build/install.log
  rm -rf "$wheels"
  mkdir -p "$wheels"
  # As the parts of one pipeline, both stop at an interrupt, and neither outlives the script.
  { "$@" >&2; } | build_wheel "$wheels" "$log"
  pip install --quiet --no-deps --force-reinstall "$wheels"/convpack-*.whl
}

enter_venv() {
  if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: convpack needs Python 3.11 or later; set PYTHON to one" >&2
    return 1
  fi
  [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
  source "$root/.venv/bin/activate"
  # Packages are installed without bytecode, so with this set each process would compile them again.
  unset PYTHONDONTWRITEBYTECODE
}

build_wheel() {
  if ! pip wheel --verbose --no-deps --wheel-dir "$1" "$root" 2>&1 | tee "$2" | show_progress; then
    tail -n 50 "$2" >&2
    echo "error: convpack could not be built; $2 has the whole output" >&2
    return 1
  fi
}

# The extra with the ONNX Runtime for this machine. Drivers before 580 have only CUDA 12.
runtime_extra() {
  { nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null || true; } | awk '
    /^[0-9]+\./ { extra = $1 + 0 < 580 ? "gpu-cu12" : "gpu" }
    END { print extra ? extra : "cpu" }'
}

# `install_requirements EXTRA...` adds the ONNX Runtime that suits this machine.
install_requirements() {
  local runtime other=onnxruntime list=$root/build/requirements.txt
  runtime=$(runtime_extra)
  [ "$runtime" != cpu ] || other=onnxruntime-gpu
  # The two runtimes overwrite each other's files.
  if pip show --quiet "$other" 2>/dev/null; then
    pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
  fi
  python "$root/scripts/requirements.py" "$runtime" "$@" >"$list"
  # Python compiles the few modules that are used, when they are first imported.
  pip install --no-compile --requirement "$list" | show_progress
}

# Those of this machine's GPUs that the kernels and the compiler support, or else the H100's.
own_architectures() {
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } | sort -u | awk '
    /^[0-9]+\.[0-9]$/ && $1 >= 7.5 {
      list = list (list ? ";" : "") ($1 > 12.1 ? "90-virtual" : $1 * 10 "-real")
    }
    END { print list ? list : "90-real" }'
}

# pip's stages, and the compiler's count of files.
show_progress() {
  sed --unbuffered -nE 's/^ *((Downloading|Installing collected|\[[ 0-9/%]+\]).{0,90}).*/\1/p' >&2
}
