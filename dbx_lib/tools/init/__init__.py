"""Writes a first experiment for a user's data."""
