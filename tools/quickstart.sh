#!/usr/bin/env bash
# Installs what is missing, builds the command, and takes a small model from dense weights to timed kernels.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh
cmake --preset default >/dev/null
cmake --build --preset default --target nmgen

folder=build/quickstart
rm -rf "$folder"
mkdir -p "$folder"
export NMGEN_DB=$folder/tuning.db

show() {
  printf '\n$ nmgen %s\n' "$*"
  build/nmgen "$@"
}

python3 tools/make_demo_model.py "$folder/dense.safetensors"
show pack "$folder/dense.safetensors" -o "$folder/packed.safetensors" --prune 2:4

if build/nmgen doctor >"$folder/doctor.txt" 2>&1; then
  show tune "$folder/packed.safetensors" --batch 1,16,256
  show bench "$folder/packed.safetensors" --batch 1,16,256 --verify
else
  show compile "$folder/packed.safetensors" --batch 1,16,256 --gpu H100
  printf '\nNothing was run or timed, since kernels cannot run here. nmgen doctor says:\n\n'
  cat "$folder/doctor.txt"
fi
