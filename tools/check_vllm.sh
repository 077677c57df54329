#!/usr/bin/env bash
# Runs tests/vllm on the newest vLLM, or on the release that is named, installed as a user would install it. Further
# arguments go to pytest: `tools/check_vllm.sh 0.36.0 -k server`. The environment is kept in .cache for next time.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONPATH # It could hide the installed vLLM or nmgen.

release=newest wanted=vllm
if [[ ${1:-} == [0-9]* ]]; then
  release=$1 wanted=vllm==$1
  shift
fi
environment=.cache/vllm-$release
install() { "$environment/bin/pip" install --quiet --disable-pip-version-check "$@"; }

tools/setup.sh
[[ -x .venv/bin/pip ]] || python3 -m venv .venv # Its pip installs the format libraries.
tools/format_libraries.sh
python3 -m venv "$environment"
# First alone, since pip would settle a conflict with the other packages by choosing an older vLLM.
install --upgrade "$wanted"
installed=$("$environment/bin/python" -c 'from importlib.metadata import version; print(version("vllm"))')
install "vllm==$installed" . accelerate peft pytest
echo "Testing vLLM $installed"
"$environment/bin/python" -m pytest tests/vllm "$@"
