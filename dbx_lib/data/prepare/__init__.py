"""What the driver does with data before any rank starts: opening, checking and packing."""
