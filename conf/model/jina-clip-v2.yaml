# Needs model.trust_remote_code=true. The code and weights are CC BY-NC 4.0: no commercial use.
backend: transformers
name: jinaai/jina-clip-v2
