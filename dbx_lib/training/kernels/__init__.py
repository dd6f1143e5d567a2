"""Quicker ways to compute stock layers."""
