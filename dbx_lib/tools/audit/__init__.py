"""Finds wrong labels, duplicates and outliers in an experiment's data."""
