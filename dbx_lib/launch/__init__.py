"""Starts ranks, watches them, and gives each a Worker through which it talks to its peers."""
