"""How posteriors are saved."""

from dkjax.files.record import Record

RECORDS = [
    Record(
        "posterior",
        "dkjax.posterior.posterior:Posterior",
        ("networks", "sigma", "radii", "noise_layers", "noise_floor", "diverged", "sampler", "verdict"),
        format_1="Posterior",
    ),
    Record(
        "verdict",
        "dkjax.posterior.verdict:Verdict",
        ("status", "r_hat", "effective_draws", "divergent", "left_out"),
        format_1="Verdict",
    ),
]
