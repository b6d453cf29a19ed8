"""Indexes of samples, and local copies of remote shards."""
