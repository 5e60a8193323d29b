#!/usr/bin/env bash
# Every check and benchmark that needs a GPU, on random weights and with no network. docs/speed.md says what to expect.
#   scripts/gpu_checks.sh DATA_FOLDER WORK_FOLDER [PART ...]
# DATA_FOLDER holds dolly/, bitext/, banking77/, formats/, llama2-tokenizer/ and model-configs/. WORK_FOLDER takes 30 GB.
# It ends within BUDGET_SECONDS (570), and names the parts that failed or had no time left.
# With REHEARSE=1, tiny models stand in for the large ones, and a CPU will do.
set -uo pipefail
script=$(realpath "$0") data=$(realpath "${1:?the data folder}") work=$(realpath -m "${2:?a folder to work in}")
shift 2
cd "$(dirname "$script")/.." && mkdir -p "$work" || exit 2
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 WANDB_MODE=disabled PYTHONUNBUFFERED=1
python=${PYTHON:-python} configs=$data/model-configs tokenizer=$data/llama2-tokenizer dolly=$data/dolly/dolly.jsonl
job=(recipe=qlora_llama7b "data.path=$dolly" data.privacy.enabled=false data.validation=0 data.test=0.002 devices=1 eval.max_new_tokens=16)
benchmark=("$python" scripts/benchmark.py "$data" --found "$work/trl-settings.json" --keep-models --packing)
writing=(--prompts 256 --new-tokens 128 --batch-sizes 32 64 --batch-tokens 4096)
steps=250 # of 4 examples

# The most telling first, each with the most seconds that it may take, so that one that hangs leaves time for others.
order=(recipe ragged tests generation shared dpo qwen capped qlora dense support plan70b)
declare -A limit=([recipe]=180 [ragged]=240 [tests]=180 [generation]=150 [shared]=240 [dpo]=300 [qwen]=180 [capped]=240 [qlora]=240 [dense]=240 [support]=240 [plan70b]=60)

if [[ ${REHEARSE:-} ]]; then
  mkdir -p "$work/tiny" && configs=$work/tiny steps=3 benchmark+=(--updates 1 --trl-batch 2) writing+=(--prompts 4 --new-tokens 4)
  shape='"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 32000, "max_position_embeddings": 4096'
  echo "{\"model_type\": \"llama\", $shape}" >"$configs/Llama-2-7b-hf.json"
  echo "{\"model_type\": \"qwen3\", $shape}" >"$configs/Qwen3-8B.json"
fi

model() { "$python" scripts/random_model.py "$configs/$1.json" "$tokenizer" "$work/$1" >&2 && echo "$work/$1"; }

against_trl() { "${benchmark[@]}" --model "$(model Llama-2-7b-hf)" --workloads "$1" --methods "$2"; }

run_recipe() {
  rm -rf "$work/run"
  "$python" -m train "${job[@]}" "model.name=$(model Llama-2-7b-hf)" "train.max_steps=$steps" "out=$work/run" "$@" | tee "$work/run.txt"
  [[ $? == [03] ]] && "$python" -c '
import json, sys
rows = [json.loads(line) for line in open(sys.argv[1])]
total = {key: sum(row[key] for row in rows) for key in ("examples", "seconds")}
print("{examples} examples in {seconds:.1f} s".format(**total), "at a peak of %.1f GiB" % rows[-1]["memory_gib"])' "$work/run/metrics.jsonl" &&
    ! grep -qE "Going on without|Taking the reference" "$work/run.txt"
}

recipe() { run_recipe; }
capped() { run_recipe train.memory_gib=8; }
ragged() { against_trl ragged lora; }
support() { against_trl support lora; }
shared() { against_trl shared lora; }
dense() { against_trl dense lora; }
dpo() { against_trl pairs lora; }
qlora() { against_trl ragged qlora; }
qwen() { "${benchmark[@]}" --model "$(model Qwen3-8B)" --workloads dense --methods lora --alone; }
tests() { "$python" -m pytest -m cuda --quiet --tb=short --numprocesses 4 -p no:cacheprovider; }
generation() { "$python" scripts/benchmark_generation.py "$dolly" --model "$(model Llama-2-7b-hf)" "${writing[@]}"; }

plan70b() {
  mkdir -p "$work/70b" && cp "$tokenizer"/token* "$work/70b" && cp "$data/model-configs/Llama-2-70b-hf.json" "$work/70b/config.json"
  "$python" -m train "${job[@]}" "model.name=$work/70b" train.memory_gib=48 dry_run=true | grep -A2 '^memory' | tee "$work/70b.txt"
  grep -q peak "$work/70b.txt" && ! grep -q "doesn't fit" "$work/70b.txt"
}

if [[ ${1:-} == --part ]]; then # as this script calls itself below
  "$2"
  exit
fi

(($#)) || set -- "${order[@]}"
for part; do
  [[ ${limit[$part]:-} ]] || { echo "There is no part $part. The parts: ${order[*]}" >&2 && exit 2; }
done
failed=() not_run=()
for part; do
  left=$((${BUDGET_SECONDS:-570} - SECONDS))
  if ((left < limit[$part] / 3)); then
    not_run+=("$part")
    continue
  fi
  echo "== $part, at $SECONDS s"
  # timeout kills the whole process group, so that no worker is left holding the GPU.
  timeout --signal=KILL "$((left < limit[$part] ? left : limit[$part]))" "$script" "$data" "$work" --part "$part" </dev/null ||
    failed+=("$part")
done
echo "== Done in $SECONDS s. Failed: ${failed[*]:-none}. No time left for: ${not_run[*]:-none}."
((${#failed[@]} + ${#not_run[@]} == 0))
