"""The only records that a saved file can hold, with one module for each product."""

from dkjax.files.schemas import column_encoding, networks, posteriors, regressors, shrunk_models, spectra

RECORDS = [
    *networks.RECORDS,
    *spectra.RECORDS,
    *shrunk_models.RECORDS,
    *posteriors.RECORDS,
    *regressors.RECORDS,
    *column_encoding.RECORDS,
]
