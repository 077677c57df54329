#!/usr/bin/env bash
# Installs vLLM for tests/vllm, in a folder of its own and without the gigabytes of GPU libraries that it asks for.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=.cache/vllm
[[ ! -d $folder ]] || exit 0
install() { .venv/bin/pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile "$@"; }

rm -rf "$folder.part"
install --target "$folder.part/server" --requirement tests/vllm/requirements.txt
# These would bring a second PyTorch.
install --target "$folder.part/engine" --no-deps vllm==0.26.0 compressed-tensors==0.17.0 xgrammar==0.2.9 torchvision==0.26.0
mv "$folder.part" "$folder"
