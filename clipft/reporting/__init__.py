"""What a run tells people and programs: the console, JSON lines, trackers and the HTML report."""
