"""Networks as pytrees, and the paper's norm-constrained class F."""
