# @package _global_
data:
  kind: demo
train:
  epochs: 10
