backend: open_clip
name: coca_ViT-L-14
pretrained: laion2b_s13b_b90k
