# For a 12-hour slot.
defaults:
  - override /tune: lora
train:
  max_time: 11h30m
checkpoint:
  every_minutes: 5
  keep: 2  # a mounted drive uploads in the background, so the newest may not have arrived
