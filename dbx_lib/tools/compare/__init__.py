"""`compare`: scores several runs on the same pictures, and says which leads are beyond noise."""
