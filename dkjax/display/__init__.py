"""Showing results and progress."""
