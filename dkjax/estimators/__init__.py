"""The paper's two estimators: least squares over F, and the posterior under a uniform prior on F."""
