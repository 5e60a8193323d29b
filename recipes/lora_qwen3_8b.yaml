# python -m train recipe=lora_qwen3_8b data.path=YOUR_FILE
# LoRA on Qwen3 8B; needs a GPU with about 24 GiB
model: qwen3_8b
method: lora
data:
  path: bundled:support_routing.jsonl  # model-written
