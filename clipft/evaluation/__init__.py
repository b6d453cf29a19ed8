"""Score a model on held-out data: retrieval both ways, and zero-shot classification."""
