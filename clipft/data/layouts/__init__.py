"""Detects how a source is laid out. Every guess about data is made here."""
