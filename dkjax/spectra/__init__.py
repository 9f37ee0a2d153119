"""A layer's kernel: its moments, its spectrum and its degree of freedom.

`stream` takes batches in. It sums their `moments` and, for what moments cannot show, counts `copies`, notes
`outliers` and keeps a `reservoir` of rows for `leave_out`. The result is a `spectrum`. `gram` has the same
quantities as pure functions, for activations that fit in memory.
"""
