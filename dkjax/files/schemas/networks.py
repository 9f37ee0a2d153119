"""How networks and ERM fits are saved."""

from dkjax.files.record import Record

RECORDS = [
    Record("network", "dkjax.network.layers:Network", ("layers", "activation"), format_1="Network"),
    Record("layer", "dkjax.network.layers:Layer", ("weight", "bias"), format_1="Layer"),
    Record("radii", "dkjax.network.ball:Radii", ("weight", "bias"), format_1="Radii"),
    Record(
        "erm_fit",
        "dkjax.training.erm:ErmFit",
        ("network", "losses", "risk", "stationarity", "binding"),
        format_1="ErmFit",
    ),
]
