"""Checks of the environment. Only `torch_checks` imports torch, and it runs in its own process."""
