# Later entries win. Every key and its default is declared in clipft/schema.
defaults:
  - clipft_schema
  - _self_
  - precision: auto
  - memory: auto
  - tune: full
  - optim: adamw
  - parallel: auto
  - data: shards
  - model: vit-b-32
  - experiment@_global_: null
