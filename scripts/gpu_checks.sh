#!/usr/bin/env bash
# Every check and benchmark that needs a GPU, on random weights and with no network. docs/speed.md says what to expect.
#   scripts/gpu_checks.sh DATA_FOLDER WORK_FOLDER [PART ...]
# DATA_FOLDER holds dolly/, banking77/, llama2-tokenizer/ and model-configs/. WORK_FOLDER takes 30 GB.
# With REHEARSE=1, tiny models stand in for the large ones, and a CPU will do.
set -uo pipefail
data=$(realpath "${1:?the data folder}") work=$(realpath -m "${2:?a folder to work in}")
shift 2
cd "$(dirname "$0")/.." && mkdir -p "$work" || exit 2
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 WANDB_MODE=disabled
python=${PYTHON:-python} configs=$data/model-configs tokenizer=$data/llama2-tokenizer
job=(recipe=qlora_llama7b "data.path=$data/dolly/dolly.jsonl" data.privacy.enabled=false data.validation=0 data.test=0.002 devices=1)
benchmark=("$python" scripts/benchmark.py "$data" --found "$work/trl-settings.json" --one-process)
steps=250 # of 4 examples

if [[ ${REHEARSE:-} ]]; then
  mkdir -p "$work/tiny" && configs=$work/tiny steps=3 benchmark+=(--tokens 1 --repeats 1)
  shape='"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 32000, "max_position_embeddings": 4096'
  echo "{\"model_type\": \"llama\", $shape}" >"$configs/Llama-2-7b-hf.json"
  echo "{\"model_type\": \"qwen3\", $shape}" >"$configs/Qwen3-8B.json"
fi

model() { "$python" scripts/random_model.py "$configs/$1.json" "$tokenizer" "$work/$1" >&2 && echo "$work/$1"; }

tests() { "$python" -m pytest -m cuda --quiet -p no:cacheprovider; }

table() { "${benchmark[@]}" --model "$(model Llama-2-7b-hf)"; }

qwen() { "${benchmark[@]}" --model "$(model Qwen3-8B)" --workloads dense --methods lora --alone; }

capped() { "${benchmark[@]}" --model "$(model Llama-2-7b-hf)" --workloads dense --methods qlora --alone --memory-gib 8 --tokens 1 --repeats 1; }

recipe() {
  rm -rf "$work/run"
  "$python" -m train "${job[@]}" "model.name=$(model Llama-2-7b-hf)" "train.max_steps=$steps" "out=$work/run"
  [[ $? == [03] ]] && "$python" -c '
import json, sys
rows = [json.loads(line) for line in open(sys.argv[1])]
total = {key: sum(row[key] for row in rows) for key in ("examples", "seconds")}
print("{examples} examples in {seconds:.1f} s".format(**total), "at a peak of %.1f GiB" % rows[-1]["memory_gib"])' "$work/run/metrics.jsonl"
}

plan70b() {
  mkdir -p "$work/70b" && cp "$tokenizer"/token* "$work/70b" && cp "$data/model-configs/Llama-2-70b-hf.json" "$work/70b/config.json"
  "$python" -m train "${job[@]}" "model.name=$work/70b" train.memory_gib=48 dry_run=true | grep -A2 '^memory' | tee "$work/70b.txt"
  grep -q peak "$work/70b.txt" && ! grep -q "doesn't fit" "$work/70b.txt"
}

failed=()
parts=("$@")
((${#parts[@]})) || parts=(table recipe capped qwen tests plan70b)
for part in "${parts[@]}"; do
  echo "== $part, at $SECONDS s"
  "$part" || failed+=("$part")
done
echo "== Done in $SECONDS s. Failed: ${failed[*]:-none}"
((${#failed[@]} == 0))
