# @package _global_
method:
  name: full
