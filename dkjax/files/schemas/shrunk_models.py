"""How the result of `shrink` is saved. A model's code is the user's, so only its arrays are."""

from dkjax.files.record import Fields, Record


def _model_as_arrays(fields: Fields) -> Fields:
    from dkjax.files.model_arrays import as_arrays

    return fields | {"model": as_arrays(fields["model"])}


def _model_rebuilt(fields: Fields, like: object) -> Fields:
    from dkjax.files.model_arrays import from_arrays

    return fields | {"model": from_arrays(fields["model"], like)}


def _from_format_1(fields: Fields) -> Fields:
    """Format 1 held a Flax model as its arrays by name, and recorded neither costs nor synthetic rows."""
    model = fields["model"]
    return fields | {
        "model": {"arrays": model, "masks": {}, "widths_from_module": True} if isinstance(model, dict) else model,
        "kinds": dict.fromkeys(fields["widths"], "unit"),
        "standalone": not (isinstance(model, dict) and any(name.startswith("params.") for name in model)),
        "left_whole_shares": {},
        "synthetic_rows": 0,
        **dict.fromkeys(("flops", "original_flops", "speedup", "augmentation")),
    }


RECORDS = [
    Record(
        "shrunk",
        "dkjax.shrinking.result:Shrunk",
        (
            *(
                "model",
                "standalone",
                "widths",
                "original_widths",
                "kinds",
                "kept",
                "left_whole",
                "left_whole_shares",
            ),
            *("parameters", "original_parameters", "flops", "original_flops", "speedup"),
            *("error", "standard_error", "untuned_error", "loss", "tolerance", "curve", "estimated_curve"),
            *("augmentation", "synthetic_rows"),
        ),
        before_saving=_model_as_arrays,
        after_loading=_model_rebuilt,
        format_1="Shrunk",
        from_format_1=_from_format_1,
    ),
    Record(
        "candidate", "dkjax.shrinking.fitting:Candidate", ("widths", "parameters", "error"), format_1="Candidate"
    ),
    # Linen's boxes, which name the mesh axes that an array is split over.
    Record("partitioned", "flax.core.meta:Partitioned", ("value", "names"), memory_only=("mesh",)),
    Record(
        "logically_partitioned",
        "flax.linen.spmd:LogicallyPartitioned",
        ("value", "names", "rules"),
        memory_only=("mesh",),
    ),
]
