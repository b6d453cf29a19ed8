"""The loop knows time and files; the step knows the mathematics."""
