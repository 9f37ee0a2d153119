"""Analysing a model's layers, and making them narrower with a measured error."""
