"""How the result of `shrink` is saved. A Flax model's class is code, so only its arrays are."""

from dkjax.files.record import Fields, Record
from dkjax.models.adapt import flax_arrays, flax_model
from dkjax.network.layers import Network


def _model_as_arrays(fields: Fields) -> Fields:
    model = fields["model"]
    return fields if isinstance(model, Network) else fields | {"model": flax_arrays(model)}


def _model_rebuilt(fields: Fields, like: object) -> Fields:
    model = fields["model"]
    return fields if isinstance(model, Network) else fields | {"model": flax_model(like, model)}


RECORDS = [
    Record(
        "shrunk",
        "dkjax.shrinking.shrink:Shrunk",
        (
            *("model", "widths", "original_widths", "kept", "left_whole", "parameters", "original_parameters"),
            *("error", "standard_error", "untuned_error", "loss", "tolerance", "curve", "estimated_curve"),
            *("augmentation", "synthetic_rows"),
        ),
        before_saving=_model_as_arrays,
        after_loading=_model_rebuilt,
        format_1="Shrunk",
        from_format_1=lambda fields: fields | {"augmentation": None, "synthetic_rows": 0},
    ),
    Record(
        "candidate", "dkjax.shrinking.fitting:Candidate", ("widths", "parameters", "error"), format_1="Candidate"
    ),
]
