"""How a fitted `Regressor` is saved."""

import numpy as np

from dkjax.files.record import Fields, Record


def _without_generator(fields: Fields) -> Fields:
    """A random generator in mid-stream is not a setting."""
    return fields | {"random_state": None} if isinstance(fields["random_state"], np.random.RandomState) else fields


def _regressor_from_format_1(fields: Fields) -> Fields:
    """Format 1 used scikit-learn's attribute names."""
    return {name.removesuffix("_").removesuffix("_in"): value for name, value in fields.items()}


RECORDS = [
    Record(
        "regressor",
        "dkjax.regression.regressor:Regressor",
        (
            *("method", "hidden", "start", "radius", "activation", "steps", "sampler", "effort", "impute"),
            "random_state",
            *("network", "posterior", "calibration", "sizing", "encoding", "target", "flat_target", "n_features"),
        ),
        optional=("feature_names", "missing_words"),
        attributes={
            "network": "network_",
            "posterior": "posterior_",
            "calibration": "calibration_",
            "sizing": "sizing_",
            "encoding": "encoding_",
            "target": "target_",
            "flat_target": "flat_target_",
            "n_features": "n_features_in_",
            "feature_names": "feature_names_in_",
            "missing_words": "missing_words_",
        },
        before_saving=_without_generator,
        format_1="Regressor",
        from_format_1=_regressor_from_format_1,
    ),
    Record(
        "sizing",
        "dkjax.regression.sizing:Sizing",
        (
            *("trained", "dead", "dof", "chosen", "lam", "radius", "parameters", "errors", "notes", "analysis"),
            *("observed", "predicted"),
        ),
        format_1="Sizing",
    ),
    Record(
        "calibration",
        "dkjax.regression.bayes:Calibration",
        ("candidates", "chosen", "log_likelihood", "choosing_levels", "reporting_levels"),
        format_1="Calibration",
    ),
]
