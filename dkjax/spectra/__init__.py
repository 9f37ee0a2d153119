"""A layer's kernel: its moments, its spectrum and its degree of freedom."""
