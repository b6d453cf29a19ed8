"""The work of `clipft pack` and `clipft inspect`."""
