"""Projected gradient descent and its optimisers."""
