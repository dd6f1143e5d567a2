"""Turns a stored record into pixels and labels."""
