# python -m train recipe=distill data.path=YOUR_PROMPTS teacher.model=YOUR_TEACHER
# Distil SmolLM2-360M into SmolLM2-135M; runs on a CPU
model: smollm2_135m
teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  max_new_tokens: 256
data:
  path: bundled:support_prompts.jsonl  # model-written
  test: 0.2
train:
  learning_rate: 5e-4  # for this student with LoRA; null chooses it for another model or method
  batch_size: 8
eval:
  gates:
    improved: {metric: chrf, vs: base}
    finishes: {metric: stops, vs: teacher, margin: 0.1}
    no_loops: {metric: repetition, vs: teacher, margin: 0.1}
    # Where answers are labels: kept_up: {metric: exact_match, vs: teacher, margin: 0.03}
