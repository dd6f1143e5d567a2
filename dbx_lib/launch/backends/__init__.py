"""The two libraries that carry sums between ranks."""
