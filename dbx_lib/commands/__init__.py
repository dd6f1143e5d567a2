"""The driver's side: check the input, launch the ranks, and keep the run's records."""
