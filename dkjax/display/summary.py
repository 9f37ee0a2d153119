"""The facts of a fitted table, for scripts and in words."""

from typing import NotRequired, TypedDict

import pandas as pd

from dkjax.regression.regressor import Regressor


class ColumnFacts(TypedDict):
    """A column has either categories, or a least and a greatest value."""

    categories: NotRequired[list[str]]
    low: NotRequired[float]
    high: NotRequired[float]
    missing: int


class Facts(TypedDict):
    """What `dkjax fit --json` prints."""

    target: str
    method: str
    rows_read: int
    rows_dropped: int
    columns: dict[str, ColumnFacts]
    left_out: dict[str, str]
    layers: list[dict[str, float]]
    lam: float
    radius: float
    parameters: dict[str, int]
    held_out_rows: int
    held_out_rmse: dict[str, float]
    notes: list[str]
    posterior: dict[str, object] | None


def facts(
    regressor: Regressor,
    features: pd.DataFrame,
    target: pd.Series,
    rows_read: int,
    rows_dropped: int,
    left_out: dict[str, str],
) -> Facts:
    sizing = regressor.sizing_
    columns = [*features.items(), (target.name, target)]
    categories = [*regressor.encoding_.categories, None]
    layers = zip(sizing.trained, sizing.dead, sizing.dof, sizing.chosen, strict=True)
    return {
        "target": str(target.name),
        "method": regressor.method,
        "rows_read": rows_read,
        "rows_dropped": rows_dropped,
        "columns": {
            str(name): _column(values, known) for (name, values), known in zip(columns, categories, strict=True)
        },
        "left_out": left_out,
        "layers": [
            dict(zip(("trained_width", "dead_units", "N", "chosen_width"), layer, strict=True)) for layer in layers
        ],
        "lam": sizing.lam,
        "radius": sizing.radius,
        "parameters": sizing.parameters,
        "held_out_rows": sizing.held_out_rows,
        "held_out_rmse": sizing.errors,
        "notes": sizing.notes,
        "posterior": _posterior(regressor),
    }


def _posterior(regressor: Regressor) -> dict[str, object] | None:
    if regressor.posterior_ is None or regressor.calibration_ is None:
        return None
    return regressor.posterior_.verdict._asdict() | {
        "model": regressor.calibration_.chosen,
        "held_out_log_likelihood": regressor.calibration_.log_likelihood,
        "held_out_coverage_90": regressor.calibration_.coverage(0.9),
    }


def _column(values: pd.Series, categories: list[str] | None) -> ColumnFacts:
    missing = int(values.isna().sum())
    if categories is not None:
        return {"categories": [name for name in categories if name], "missing": missing}
    return {"low": float(values.min()), "high": float(values.max()), "missing": missing}


def column_in_words(column: ColumnFacts) -> str:
    if "categories" in column:
        names = column["categories"]
        text = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    else:
        text = f"{column.get('low'):.6g} to {column.get('high'):.6g}"
    return text + (f" ({column['missing']:,} missing)" if column["missing"] else "")


def in_words(found: Facts, regressor: Regressor) -> str:
    dropped = (
        f"dropped {found['rows_dropped']:,} with no {found['target']}" if found["rows_dropped"] else "dropped none"
    )
    described = {name: column_in_words(column) for name, column in found["columns"].items()}
    described[found["target"]] += " (the target)"
    described |= {name: f"left out: {reason}" for name, reason in found["left_out"].items()}
    indent = max(map(len, described))
    lines = [f"  {name:<{indent}}  {text}" for name, text in described.items()]
    return "\n".join([f"Read {found['rows_read']:,} rows and {dropped}.", *lines, "", repr(regressor.sizing_)])
