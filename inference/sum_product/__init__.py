"""Log-space arithmetic, tensor contraction and variable elimination."""
