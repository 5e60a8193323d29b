# python -m train recipe=tool_calling data.path=YOUR_FILE
# Teach SmolLM2-135M to call tools, and count its mistakes by kind; runs on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  template: chatml  # its own leaves tools out; set auto for a model such as Qwen 3
data:
  path: bundled:support_tools.jsonl  # model-written
  test: 0.25
train:
  batch_size: 8
  epochs: 3
eval:
  gates:
    correct: {metric: tool_calls, min: 0.7}
    known_tools: {metric: unknown_tool, max: 0.15}
    valid_arguments: {metric: invalid_arguments, max: 0.15}
    right_values: {metric: wrong_values, max: 0.25}
    right_sequence: {metric: wrong_sequence, max: 0.25}
    improved: {metric: loss, vs: base}
