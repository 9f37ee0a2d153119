"""How spectra and analyses are saved."""

from dkjax.files.record import Fields, Record


def _without_rows(fields: Fields) -> Fields:
    from dkjax.spectra.spectrum import Spectrum

    return fields | {"sample": Spectrum(**fields).without_rows().sample}


def _spectrum_from_format_1(fields: Fields) -> Fields:
    """Format 1 held a sample of the rows, and looked for neither copies nor outliers."""
    from dkjax.spectra.leave_out import RowSample

    if fields["rows"] < 1:
        raise ValueError("it is damaged: a spectrum has no rows")
    if sample := fields["sample"]:
        rows = sample.fields["rows"]
        sample = RowSample(rows, sample.fields["sequences"], sample.fields["share"], largest=rows[:0])
    return _without_rows(fields | {"distinct_rows": fields["rows"], "sample": sample, "outliers": ()})


RECORDS = [
    Record(
        "spectrum",
        "dkjax.spectra.spectrum:Spectrum",
        ("rows", "distinct_rows", "mean", "covariance", "sample", "outliers"),  # the sample is an excess_curve
        before_saving=_without_rows,
        format_1="Spectrum",
        from_format_1=_spectrum_from_format_1,
    ),
    Record("excess_curve", "dkjax.spectra.leave_out:ExcessCurve", ("lams", "values")),  # leave-out N less plug-in N
    Record("outliers", "dkjax.spectra.outliers:Outliers", ("kind", "number", "share", "largest")),
    Record(
        "analysis",
        "dkjax.shrinking.analyze:Analysis",
        ("layers", "lam", "left_whole", "left_whole_shares"),
        format_1="Analysis",
        from_format_1=lambda fields: fields | {"left_whole_shares": {}},
    ),
]
