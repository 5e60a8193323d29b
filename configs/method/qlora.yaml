# @package _global_
method:
  name: qlora
