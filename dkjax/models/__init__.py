"""Any model as a function of its parameters: its layers, the units that can go, and the model without them.

A new kind of model needs one adapter in `adapters/`. Everything else here reads the function's jaxpr.
"""
