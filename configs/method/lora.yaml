# @package _global_
method:
  name: lora
