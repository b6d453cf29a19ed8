"""One launch of a run: find where it starts, prepare it, train, and leave the folder in order."""
