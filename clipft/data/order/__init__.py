"""The order of samples, which depends only on the seed and the position."""
