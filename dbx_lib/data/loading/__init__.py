"""Fetches, decodes and augments a rank's examples, and hands them over as batches."""
