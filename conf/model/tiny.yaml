# @package _global_
# A small CLIP that starts from random weights, so it takes a pre-training learning rate.
model:
  backend: open_clip
  name: tiny
  pretrained: null
optim:
  lr: 2.0e-3
