"""Export formats. Each is a module `NAME_format.py` with `write`, `reload`, and `USAGE` or `usage`."""
