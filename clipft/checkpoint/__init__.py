"""Run folders and checkpoints: plain JSON and safetensors, written atomically."""
