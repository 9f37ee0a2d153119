"""A small network for a table: its features, its widths and its intervals."""
