"""The public functions. The command line is made from their signatures and docstrings."""
