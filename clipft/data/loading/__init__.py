"""From samples to batches: the loader, its worker processes, and decoding."""
