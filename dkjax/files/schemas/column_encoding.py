"""How a `Regressor`'s knowledge of its columns is saved."""

from dkjax.files.record import Record

RECORDS = [
    Record(
        "encoding",
        "dkjax.regression.encoding:Encoding",
        ("categories", "low", "high", "median", "scaling"),
        format_1="Encoding",
    ),
    Record("scaling", "dkjax.regression.encoding:Scaling", ("centre", "spread"), format_1="Scaling"),
]
