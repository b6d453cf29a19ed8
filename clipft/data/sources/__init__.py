"""One file for each form that data comes in."""
