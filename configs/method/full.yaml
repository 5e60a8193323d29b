# @package _global_
method:
  name: full
train:
  learning_rate: 2e-5
