"""Measures how fast an experiment reads, trains and predicts, before a cluster is paid for.

`input`, `train` and `predict` each have the driver's part of one benchmark, and its figures. What
the ranks run is apart, in `jobs`, so that they do not import what draws the charts.
"""
