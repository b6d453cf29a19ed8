backend: transformers
name: null
