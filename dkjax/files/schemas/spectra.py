"""How spectra and analyses are saved."""

from dkjax.files.record import Record

RECORDS = [
    Record(
        "spectrum",
        "dkjax.spectra.spectrum:Spectrum",
        ("rows", "mean", "covariance", "sample"),
        format_1="Spectrum",
    ),
    Record("row_sample", "dkjax.spectra.spectrum:RowSample", ("rows", "sequences", "share"), format_1="RowSample"),
    Record("analysis", "dkjax.shrinking.analyze:Analysis", ("layers", "lam", "left_whole"), format_1="Analysis"),
]
