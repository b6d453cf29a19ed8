"""From the user's files to records: a `Layout` is detected, and then obeyed."""
