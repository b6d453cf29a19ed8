backend: open_clip
name: ViT-B-32
pretrained: laion2b_s34b_b79k
