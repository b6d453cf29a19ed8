# For a 12-hour slot on a small disk.
defaults:
  - override /tune: lora
train:
  max_time: 11h30m
checkpoint:
  every_minutes: 5
  keep: 1
