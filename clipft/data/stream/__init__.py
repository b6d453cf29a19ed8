"""From samples to batches: their order, the worker processes, decoding and transforms."""
