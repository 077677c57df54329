#!/usr/bin/env bash
# Installs whatever the build and the tests lack: Debian packages, and NVIDIA's libraries as wheels in .venv.
# With --python, also what the Python package and its tests need, which includes PyTorch.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

# Whether nmgen will find this library. The places are those of generator/compiler/nvidia_library.cpp.
has_library() {
  local folder loader_folders
  IFS=: read -ra loader_folders <<<"${LD_LIBRARY_PATH:-}"
  for folder in "${CUDA_HOME:-/usr/local/cuda}/lib64" /usr/local/cuda/lib64 "${loader_folders[@]}" \
    {"${VIRTUAL_ENV:-.venv}",.venv}/lib/python3*/site-packages/nvidia/*/lib; do
    [[ ! -e $folder/$1 ]] || return 0
  done
  [[ -e $(/sbin/ldconfig -p 2>/dev/null | awk -v name="$1" '$1 == name && !found++ { print $NF }') ]]
}

# Installs WHEEL unless LIBRARY is there for CUDA 12 or for the driver's own major version.
provide() {
  local library=$1 wheel=$2
  if has_library "$library.so.$cuda_major" || has_library "$library.so.12"; then return 0; fi
  if ((cuda_major == 13)); then wheel+="==13.0.*"; else wheel+="-cu12==12.9.*"; fi
  echo "Installing $wheel in .venv" >&2
  install_wheels "$wheel"
}

install_packages g++:g++ cmake:cmake ninja-build:ninja pkgconf:pkg-config \
  libfmt-dev nlohmann-json3-dev libsqlite3-dev libcli11-dev libxxhash-dev zlib1g-dev catch2 libboost-context-dev

# For `pip install` in a virtual environment.
python3 -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ||
  install_packages python3-dev python3-venv

# Before NVRTC, since PyTorch brings the version that it pins.
if [[ ${1:-} == --python ]]; then
  install_wheels 'nanobind==3.1.*' 'torch==2.11.*' 'transformers==5.17.*' 'peft==0.22.*' 'torch-geometric==2.8.*' \
    'sentence-transformers==6.3.*' 'diffusers==0.44.*' accelerate pytest
fi

if [[ -v NMGEN_CUDA_PATH ]]; then exit 0; fi # nmgen looks nowhere else, so a wheel would go unused.

# CUDA 13 needs driver 580. With no GPU, any version compiles.
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || driver=
cuda_major=13
if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then cuda_major=12; fi

provide libnvrtc nvidia-cuda-nvrtc
if [[ -n $driver ]]; then
  provide libcublasLt nvidia-cublas || echo "cuBLAS could not be installed, so benchmarks will leave it out." >&2
fi
