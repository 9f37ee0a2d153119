"""The posterior under the uniform-ball prior: sampling it, judging the chains, and predicting.

`sampling` is the entry point. It builds the `density` from the `prior`, and has `chains` advance the `samplers`.
The result is a `posterior`, which has a `verdict` and uses `predictive`. Its intervals are the model's own;
`regression/conformal.py` calibrates them on held-out rows.
"""
