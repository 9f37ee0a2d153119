"""Reading tables, and saving and loading results."""
