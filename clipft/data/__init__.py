"""The data: `sources/` reads it, `stream/` makes batches of it, and `holdout/` keeps some of it apart."""
