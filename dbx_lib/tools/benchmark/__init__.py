"""Measures how fast an experiment reads and trains, before a cluster is paid for."""
