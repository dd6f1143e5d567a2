"""Pretrained weights: the driver fetches them, and rank 0 puts them into the model."""
