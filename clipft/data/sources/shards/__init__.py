"""Shards in the webdataset format: local, remote, or on the Hugging Face Hub."""
