backend: open_clip
name: ViT-L-14
pretrained: laion2b_s32b_b82k
