#!/usr/bin/env bash
# Installs what is missing, builds everything and runs the tests. Arguments go to ctest: `tools/test.sh -R cache`.
# pytest is its tests `python` and `vllm`.
set -euo pipefail
cd "$(dirname "$0")/.."

# pip uses one core, so the C++ is built meanwhile.
tools/setup.sh
(tools/setup.sh --python && tools/format_libraries.sh && tools/vllm_libraries.sh) &
installer=$!
cmake --preset default
cmake --build --preset default
wait "$installer"
cmake --preset python
cmake --build --preset default

status=0
ctest --test-dir build --output-on-failure --parallel "$(nproc)" "$@" || status=$?

# ctest shows nothing of a program that passes, not even the tests that it skipped.
grep --no-filename --no-messages -e '^Skipping ' -e '^SKIPPED ' build/Testing/Temporary/LastTest.log || true
exit "$status"
