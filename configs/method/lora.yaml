# @package _global_
method:
  name: lora
train:
  learning_rate: 2e-4
