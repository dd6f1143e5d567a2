"""Runs work over many items, in threads or as a Spark job."""
