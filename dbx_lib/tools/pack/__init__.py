"""`pack`: rewrites an experiment's data as evenly sized, shuffled shards."""
