"""Reads a source as its layout says."""
