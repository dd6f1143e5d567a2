"""Scripts that measure the figures in benchmarks/README.md."""
