"""One launch of a run: where it starts, how it trains, and what it leaves in the run folder."""
