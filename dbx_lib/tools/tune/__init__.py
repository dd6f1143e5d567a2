"""Searches an experiment's keys."""
