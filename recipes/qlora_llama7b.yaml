# python -m train recipe=qlora_llama7b data.path=YOUR_FILE
# QLoRA on Llama 2 7B; needs a GPU and access to the model
model: llama2_7b
method:
  name: qlora
  rank: 8
  alpha: 16
  dropout: 0.1
data:
  path: bundled:support_routing.jsonl  # model-written
train:
  learning_rate: 2e-4
  batch_size: 4
  epochs: 1
