# python -m train recipe=distill_api data.path=YOUR_PROMPTS teacher.model=NAME teacher.url=URL
# Distil a served model into Qwen3 1.7B; needs a GPU, and sends the prompts to the server
model: qwen3_1_7b
teacher: openai  # gpt-6-luna, with the key in OPENAI_API_KEY; dry_run=true estimates the tokens
data:
  path: bundled:support_prompts.jsonl  # model-written
  test: 0.2
eval:
  gates:
    improved: {metric: chrf, vs: base}
    finishes: {metric: stops, vs: teacher, margin: 0.1}
    no_loops: {metric: repetition, vs: teacher, margin: 0.1}
