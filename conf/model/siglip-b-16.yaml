backend: transformers
name: google/siglip-base-patch16-224
