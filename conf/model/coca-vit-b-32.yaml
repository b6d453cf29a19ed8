backend: open_clip
name: coca_ViT-B-32
pretrained: laion2b_s13b_b90k
