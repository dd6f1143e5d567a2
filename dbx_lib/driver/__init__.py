"""The driver's side: it checks the input, launches the ranks, and keeps the run's records."""
