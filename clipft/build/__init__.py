"""The only place that turns a whole config into objects."""
