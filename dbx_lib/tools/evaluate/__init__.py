"""`evaluate`: scores a checkpoint, and reports on each class and example."""
