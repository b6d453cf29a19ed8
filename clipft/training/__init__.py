"""The training loop, which knows time and files, and the step, which knows the mathematics."""
