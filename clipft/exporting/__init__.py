"""Models for other tools. A format is one module with `write` and `reload`, named in `export.py`."""
