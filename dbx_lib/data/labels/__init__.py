"""Reads a source's labels, and turns their stored values into classes."""
