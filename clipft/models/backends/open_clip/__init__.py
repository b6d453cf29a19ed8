"""Models from open_clip."""
