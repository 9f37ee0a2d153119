"""How a `Regressor` is saved."""

import numpy as np

from dkjax.files.record import Fields, Record, Stored

_LEARNED = (
    *("network", "posterior", "calibration", "sizing", "encoding", "target", "flat_target", "n_features"),
    "noise",  # for "erm", the root mean square of each output's standardised held-out residuals
    "conformal",
    "units",  # what stood beside the numbers of a column, such as "kg", by the column's name
)


def _fitted_or_not(fields: Fields, like: object) -> Fields:
    lacking = [name for name in _LEARNED if name not in fields]
    if 0 < len(lacking) < len(_LEARNED):
        raise ValueError(f"it is damaged (its regressor has no {lacking[0]})")
    return fields


def _without_generator(fields: Fields) -> Fields:
    """A random generator in mid-stream is not a setting."""
    return fields | {"random_state": None} if isinstance(fields["random_state"], np.random.RandomState) else fields


def _regressor_from_format_1(fields: Fields) -> Fields:
    """Format 1 used scikit-learn's attribute names, and worked out a network's intervals from held-out targets."""
    from dkjax.regression.conformal import Conformal

    if not any(name.endswith("_") for name in fields):  # not fitted
        return fields
    fields = {name.removesuffix("_").removesuffix("_in"): value for name, value in fields.items()} | {"units": {}}
    if fields["calibration"] is not None:
        return fields | {"noise": None, "conformal": fields["calibration"].fields["conformal"]}
    sizing, spread = fields["sizing"].fields, fields["target"].fields["spread"]
    residuals = (sizing["observed"] - sizing["predicted"]) / np.where(spread > 0, spread, np.inf)
    conformal = Conformal.of(np.abs(residuals), np.arange(len(residuals)))
    return fields | {"noise": np.sqrt(np.mean(residuals**2, axis=0)), "conformal": conformal}


def _calibration_from_format_1(fields: Fields) -> Fields:
    """Format 1 pooled the outputs' scores and interpolated between them. A fine grid gives the same intervals."""
    choosing, reporting = fields.pop("choosing_levels"), fields.pop("reporting_levels")

    def on_grid(levels: np.ndarray) -> np.ndarray:
        ordered = np.concatenate([[0], np.sort(levels, axis=None), [1]])
        scores = np.interp(np.arange(1, 10_000) / 10_000, np.linspace(0, 1, len(ordered)), ordered)
        return np.tile(scores[:, None], reporting.shape[1])

    halves = {"first_half": on_grid(choosing), "second_half": np.sort(reporting, axis=0)}
    return fields | {"conformal": Stored("conformal", {"scores": on_grid(np.append(choosing, reporting))} | halves)}


RECORDS = [
    Record(
        "regressor",
        "dkjax.regression.regressor:Regressor",
        (
            "method",
            "hidden",
            "start",
            "radius",
            "activation",
            "steps",
            "sampler",
            "effort",
            "impute",
            "random_state",
        ),
        optional=(*_LEARNED, "feature_names", "missing_words"),
        attributes={
            "network": "network_",
            "noise": "noise_",
            "conformal": "conformal_",
            "posterior": "posterior_",
            "calibration": "calibration_",
            "sizing": "sizing_",
            "encoding": "encoding_",
            "target": "target_",
            "flat_target": "flat_target_",
            "units": "units_",
            "n_features": "n_features_in_",
            "feature_names": "feature_names_in_",
            "missing_words": "missing_words_",
        },
        before_saving=_without_generator,
        after_loading=_fitted_or_not,
        format_1="Regressor",
        from_format_1=_regressor_from_format_1,
    ),
    Record(
        "sizing",
        "dkjax.regression.sizing:Sizing",
        (
            *("trained", "dead", "dof", "chosen", "lam", "radius", "parameters", "errors", "notes", "analysis"),
            "held_out_rows",
        ),
        memory_only=("observed", "predicted"),
        format_1="Sizing",
        from_format_1=lambda fields: fields | {"held_out_rows": len(fields["observed"])},
    ),
    Record(
        "calibration",
        "dkjax.regression.bayes:Calibration",
        ("candidates", "chosen", "log_likelihood", "conformal"),
        format_1="Calibration",
        from_format_1=_calibration_from_format_1,
    ),
    # The sorted scores of all the held-out rows, and of each half of them.
    Record("conformal", "dkjax.regression.conformal:Conformal", ("scores", "first_half", "second_half")),
]
