"""Sources fetch examples by position; the order, decoding and augmentation are shared by all."""
