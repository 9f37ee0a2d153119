"""The posterior under the uniform-ball prior: sampling it, judging the chains, and predicting."""
