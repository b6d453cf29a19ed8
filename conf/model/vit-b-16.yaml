backend: open_clip
name: ViT-B-16
pretrained: laion2b_s34b_b88k
