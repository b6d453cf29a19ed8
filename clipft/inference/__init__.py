"""What a loaded model is used for: embedding, scoring and captioning."""
