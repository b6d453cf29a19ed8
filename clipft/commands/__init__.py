"""One file for each command. Its docstring is its help, and heavy imports wait until it runs."""
