# @package _global_
method:
  name: qlora
train:
  learning_rate: 2e-4
