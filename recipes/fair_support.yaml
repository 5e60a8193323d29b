# python -m train recipe=fair_support data.path=YOUR_FILE
# Route support messages whatever the customer's name, without forgetting; runs on a CPU
model: smollm2_135m
fairness: paired
replay:
  own_answers: true
data:
  path: bundled:support_named.jsonl  # model-written
  test: 0.25
train:
  epochs: 2
  batch_size: 8
eval:
  gates:
    accurate: {metric: exact_match, min: 0.7}
    improved: {metric: exact_match, vs: base}
    steady: {metric: flip_rate, max: 0.1}
    remembers: {metric: loss, data: replay, vs: base, margin: 0.3}
