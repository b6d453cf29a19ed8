"""Checks of the environment. Only `probe`, in a process of its own, imports torch."""
