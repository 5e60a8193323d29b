# python -m train recipe=router data.path=YOUR_LABELLED_QUERIES
# Send each query to a small, middle or large model, and to the large one when unsure; runs on a CPU
model: smollm2_135m
data:
  path: bundled:query_difficulty.jsonl  # model-written
  test: 0.2
  validation: 0.05
train:
  epochs: 1
  batch_size: 8
cascade:
  margin: 0.05
  data: 0.3
  fallback: large
eval:
  gates:
    accurate: {metric: exact_match, min: 0.8}
    decides: {metric: student_share, min: 0.6}
