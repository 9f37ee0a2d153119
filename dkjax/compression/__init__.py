"""Choosing units, sharing widths out and tuning, on plain arrays and functions."""
