# python -m train recipe=full_qwen3_1_7b data.path=YOUR_FILE
# Full tuning of Qwen3 1.7B; needs a GPU with about 40 GiB
model: qwen3_1_7b
method: full
data:
  path: bundled:support_routing.jsonl  # model-written
