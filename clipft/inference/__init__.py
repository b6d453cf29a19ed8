"""Open a stored model, and use it: embed, score and caption."""
