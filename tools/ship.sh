#!/usr/bin/env bash
# Tunes the shipped models on this machine's GPU, the most served first, and adds their winners to cache/shipped/. Build
# again to take them in. Arguments go to `nmgen tune`: once another GPU's results are built in, `--trials 4` times only
# its best few. It works in build/shipping.db, and resumes from there if it is stopped.
set -euo pipefail
cd "$(dirname "$0")/.."

database=build/shipping.db
options=("$@")
mkdir -p cache/shipped

# Exporting after each part keeps what a run that is stopped has finished. The problems that it has not reached keep
# their old winners, but the old cost weights go, since they describe other kernels.
tune() {
  build/nmgen tune --db $database "$@" "${options[@]}" | tail -n 2
  local text file joined
  text=$(build/nmgen db export --db $database --winners)
  file=cache/shipped/$(tail -n 1 <<<"$text" | cut -f 2 | tr -cs 'A-Za-z0-9\n' -).tsv
  joined=$(mktemp -d)
  (echo "$text" && if [[ -f $file ]]; then grep -v '^weights' "$file"; fi) >"$joined/all.tsv"
  build/nmgen db merge "$joined/all.tsv" --db "$joined/all.db" >/dev/null
  build/nmgen db export --db "$joined/all.db" --winners -o "$file"
  rm -r "$joined"
}

# The layers as they run: gate and up together, then q, k and v together, the attention's output, and down.
llama3_8b="28672x4096 6144x4096 4096x4096 4096x14336"
llama3_70b="57344x8192 10240x8192 8192x8192 8192x28672"
llama2_7b="22016x4096 12288x4096 4096x4096 4096x11008"
qwen2_7b="37888x3584 4608x3584 3584x3584 3584x18944"
qwen3_8b="24576x4096 6144x4096 4096x4096 4096x12288"
qwen3_32b="51200x5120 10240x5120 5120x8192 5120x25600"

# Takes a pattern, a quant and the models.
decoders() {
  local model gate_up qkv o down
  for model in "${@:3}"; do
    read -r gate_up qkv o down <<<"$model"
    tune --pattern "$1" --quant "$2" --shape={"$qkv","$o","$down"}
    if [[ $2 == *block ]]; then # vLLM's plug-in cannot interleave rows that share their scales.
      tune --pattern "$1" --quant "$2" --shape="$gate_up"
    else
      tune --pattern "$1" --quant "$2" --shape="$gate_up" --gated --activation silu
    fi
  done
}

# Qwen3-30B-A3B's and Mixtral-8x7B's. Takes a pattern and a quant.
experts() {
  tune --pattern "$1" --quant "$2" --shape=768x2048 --experts 128 --active 8 --activation silu
  tune --pattern "$1" --quant "$2" --shape=14336x4096 --experts 8 --active 2 --activation silu
}

decoders dense w4a16 "$llama3_8b" "$qwen2_7b" "$qwen3_8b" "$qwen3_32b" "$llama3_70b"
decoders dense w8a8-fp8 "$llama3_8b" "$qwen2_7b" "$llama3_70b"
decoders dense w8a8-fp8,block "$qwen3_8b" "$qwen3_32b" # As they are published.
decoders dense w4a8-fp8 "$llama3_8b"

for quant in none w4a16 w8a8-int8 w8a8-fp8; do decoders 2:4 $quant "$llama3_8b"; done
decoders 2:4 none "$llama2_7b" "$qwen2_7b"
tune --shape={3072x1024,1024x1024,4096x1024,1024x4096} # BERT-Large

experts dense w4a16
experts dense w8a8-fp8,block
experts 2:4 none
experts 2:4 w4a16
