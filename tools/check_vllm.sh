#!/usr/bin/env bash
# Runs tests/vllm on the newest vLLM, or on the release that is named, installed as a user would install it. Further
# arguments go to pytest: `tools/check_vllm.sh 0.36.0 -k server`. The environment is kept in .cache for next time.
set -euo pipefail
cd "$(dirname "$0")/.."

release=${1:-newest}
environment=.cache/vllm-$release
[[ $release == newest ]] && wanted=vllm || wanted=vllm==$release

tools/setup.sh --python
tools/format_libraries.sh
python3 -m venv "$environment"
"$environment/bin/pip" install --quiet --disable-pip-version-check --upgrade "$wanted" '.[vllm]' accelerate peft pytest
"$environment/bin/python" -m pytest tests/vllm "${@:2}"
