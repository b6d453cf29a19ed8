auto: false
chunk_size: null
recompute_image_blocks: null
recompute_text_blocks: null
offload: null
frozen_bf16: null
background_save: null
