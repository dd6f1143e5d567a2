"""The ranks' side of a run: the step, the loop, and evaluation."""
