"""`dkjax predict`: one line of CSV for each row of a table."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.csv

from dkjax.files.store import MODEL_FILE, load
from dkjax.files.tables import ReadOptions, read_prediction_table
from dkjax.regression.regressor import Regressor


def predict_table(model: Path, path: Path, options: ReadOptions, level: float | None) -> None:
    regressor = load(model / MODEL_FILE if model.is_dir() else model)
    names = getattr(regressor, "feature_names_in_", None)
    if not isinstance(regressor, Regressor) or names is None:
        raise ValueError(f"{model} does not hold a Regressor that was fitted on named columns")
    if len(regressor.target_.spread) != 1:
        raise ValueError(f"{model} predicts several targets; use it from Python")
    kinds = dict(zip(names, regressor.encoding_.categories, strict=True))
    numeric = {name: regressor.units_.get(name, "") for name, known in kinds.items() if known is None}
    categorical = [name for name, known in kinds.items() if known]
    # A code such as -999 that meant "missing" in training must not be read as a number now.
    options = replace(options, missing=(*options.missing, *getattr(regressor, "missing_words_", ())))
    table, notes = read_prediction_table(path, numeric, categorical, options)
    table = table.reindex(columns=list(kinds))
    columns = {"prediction": regressor.predict(table).ravel()}
    if level is not None:
        columns["lower"], columns["upper"] = map(np.ravel, regressor.predict_interval(table, level))
    sys.stdout.buffer.write(",".join(columns).encode() + b"\n")
    pyarrow.csv.write_csv(pyarrow.table(columns), sys.stdout.buffer, pyarrow.csv.WriteOptions(include_header=False))
    sys.stdout.flush()
    for note in notes:
        print(f"dkjax: {note}", file=sys.stderr)
    for name, strange in zip(kinds, regressor.unfamiliar(table).T, strict=True):
        _flag(name, strange, "lies outside the training range" if name in numeric else "is an unseen category")
        _flag(name, np.asarray(table[name].isna() & (name in numeric)), "is missing, and was read as the median")


def _flag(column: str, marked: np.ndarray, what: str) -> None:
    rows = np.flatnonzero(marked) + 1
    if len(rows):
        listed = ", ".join(map(str, rows[:10])) + (f" and {len(rows) - 10:,} more" if len(rows) > 10 else "")
        print(f"dkjax: {column!r} {what} in row{'s' * (len(rows) > 1)} {listed}", file=sys.stderr)
