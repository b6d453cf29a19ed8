"""Finds the samples in shards, tables and folders."""
