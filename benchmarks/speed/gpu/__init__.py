"""The races on one GPU, which benchmarks/README.md describes."""
