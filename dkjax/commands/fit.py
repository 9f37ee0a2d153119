"""`dkjax fit`: read a table, size a network for it, save it and say what happened."""

import json
import signal
import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

from dkjax.display.progress_bar import progress_bar
from dkjax.display.report import report
from dkjax.display.summary import Facts, facts, in_words
from dkjax.files.checkpoints import Checkpoints
from dkjax.files.store import MODEL_FILE, as_bytes
from dkjax.files.tables import ReadOptions, TrainingTable, read_training_table
from dkjax.files.writing import destination, write_together
from dkjax.regression.regressor import Regressor

REPORT_FILE = "report.html"
Method = Literal["erm", "bayes"]


def fit_table(
    path: Path,
    target: str,
    options: ReadOptions,
    out: Path,
    method: Method,
    seed: int,
    *,
    overwrite: bool,
    as_json: bool,
) -> None:
    _require_writable(out, overwrite)
    checkpoints = Checkpoints(out / "checkpoints")
    table = read_training_table(path, target, options)
    regressor, found = fitted(table, method, seed, checkpoints, options.not_missing)
    regressor.missing_words_ = options.missing  # pyright: ignore[reportAttributeAccessIssue]
    files = {out / REPORT_FILE: report(found, regressor).encode(), out / MODEL_FILE: as_bytes(regressor)}
    usual = signal.signal(
        signal.SIGTERM, signal.default_int_handler
    )  # Like Ctrl-C, a kill then undoes half a save.
    try:
        write_together(files, overwrite=overwrite)
    finally:
        signal.signal(signal.SIGTERM, usual)
    checkpoints.clear()
    print(json.dumps(found, indent=2) if as_json else in_words(found, regressor))
    print(f"Saved the model and {REPORT_FILE} in {out}.", file=sys.stderr if as_json else sys.stdout)


def fitted(
    table: TrainingTable,
    method: Method,
    seed: int,
    checkpoints: Checkpoints | None = None,
    not_missing: tuple[float, ...] = (),
) -> tuple[Regressor, Facts]:
    categories = {name: "category" for name, column in table.features.items() if column.dtype.kind != "f"}
    features = table.features.astype(categories)
    with progress_bar() as progress:
        regressor = Regressor(method, impute=True, random_state=seed)
        regressor.fit(features, table.target, not_missing=not_missing, progress=progress, checkpoint=checkpoints)
    regressor.units_ = table.units  # The reader has already taken them off the numbers.
    regressor.sizing_.notes.extend(table.notes)
    return regressor, facts(
        regressor, table.features, table.target, table.rows_read, table.rows_dropped, table.left_out
    )


def _require_writable(out: Path, overwrite: bool) -> None:
    """Find out before the training, not after it."""
    for path in (out / MODEL_FILE, out / REPORT_FILE):
        if path.is_file() and not overwrite:
            raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
        nearest = next(folder for folder in destination(path, overwrite=overwrite).parents if folder.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} is a file; --out needs a folder")
        TemporaryFile(dir=nearest).close()
