# python -m train recipe=quickstart
# Teach SmolLM2-135M to route support messages; a few minutes on a CPU
model: smollm2_135m
data:
  path: bundled:support_routing.jsonl  # model-written
  test: 0.2
train:
  epochs: 2
  batch_size: 8
eval:
  gates:
    accurate: {metric: exact_match, min: 0.7}
    improved: {metric: exact_match, vs: prompted}
