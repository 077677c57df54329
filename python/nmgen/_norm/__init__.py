"""What lies between two layers: the residual, the norm, and rounding to 8-bit codes."""
