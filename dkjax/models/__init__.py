"""Reading a model's layer inputs and writing narrower layers."""
