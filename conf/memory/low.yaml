auto: true
chunk_size: 4
recompute_image_blocks: all
recompute_text_blocks: all
offload: disk
background_save: false
