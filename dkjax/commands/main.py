"""The `dkjax` command. Each subcommand imports its machinery when it runs, so that `--help` is instant."""

import atexit
import gc
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dkjax.commands.cache import compilation_cache
from dkjax.files.options import ReadOptions

app = typer.Typer(
    help="Fit a regression network of the right width, from each layer's degree of freedom.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class Method(StrEnum):
    erm = "erm"
    bayes = "bayes"


def _reading(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, rich_help_panel="Reading the table", show_default=False)


Table = Annotated[Path, typer.Argument(help="A CSV, TSV, xlsx or Parquet file.", show_default=False)]
Estimator = Annotated[Method, typer.Option(help="Least squares, or the posterior under the ball prior.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes every random choice.")]
Decimal = Annotated[str | None, _reading("The decimal mark, '.' or ',', where the file leaves it open.")]
Names = Annotated[str | None, _reading("Comma-separated column names, for a file with no header.")]
Sheet = Annotated[str | None, _reading("The sheet of a workbook.")]
Encoding = Annotated[str | None, _reading("The text encoding, such as cp1251.")]
Missing = Annotated[list[str] | None, _reading("A further spelling of a missing value. Repeatable.")]


def _read_options(names: str | None, **options: str | list[str] | list[float] | None) -> ReadOptions:
    given = options | {"names": None if names is None else names.split(",")}
    return ReadOptions(**{key: tuple(v) if isinstance(v, list) else v for key, v in given.items() if v})  # pyright: ignore


@app.command()
def fit(
    table: Table,
    target: Annotated[str, typer.Option(help="The column to predict.")],
    out: Annotated[Path, typer.Option(help="The folder to save the model in.")],
    method: Estimator = Method.erm,
    seed: Seed = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model already there.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    categorical: Annotated[list[str] | None, _reading("A column to read as categories. Repeatable.")] = None,
    drop: Annotated[list[str] | None, _reading("A column to leave out. Repeatable.")] = None,
    decimal: Decimal = None,
    names: Names = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    missing: Missing = None,
    not_missing: Annotated[
        list[float] | None, _reading("A real value that looks like a missing-value code.")
    ] = None,
) -> None:
    """Train a wide network on TABLE, shrink it to the widths it needs, and save it."""
    from dkjax.commands.fit import fit_table

    options = _read_options(
        names,
        decimal=decimal,
        sheet=sheet,
        encoding=encoding,
        missing=missing,
        not_missing=not_missing,
        categorical=categorical,
        drop=drop,
    )
    fit_table(table, target, options, out, method.value, seed, overwrite=overwrite, as_json=as_json)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="The folder that `dkjax fit` wrote.", show_default=False)],
    table: Table,
    interval: Annotated[float | None, typer.Option(help="Add an interval at this level, such as 0.9.")] = None,
    decimal: Decimal = None,
    names: Names = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    missing: Missing = None,
) -> None:
    """Print a prediction for each row of TABLE, as CSV."""
    from dkjax.commands.predict import predict_table

    options = _read_options(names, decimal=decimal, sheet=sheet, encoding=encoding, missing=missing)
    predict_table(model, table, options, interval)


@app.command()
def spectrum(
    activations: Annotated[Path, typer.Argument(help="A .npy, .npz or .safetensors file of (..., units) arrays.")],
    lam: Annotated[float, typer.Option(min=1e-7, help="Where to read N, relative to the trace.")] = 1e-4,
    axis: Annotated[int, typer.Option(help="Where the units are: 1 for channels first.")] = -1,
    dtype: Annotated[
        str | None, typer.Option(help="The type of values saved as raw bits, such as bfloat16.")
    ] = None,
) -> None:
    """Print the degree of freedom of each array of saved activations."""
    from dkjax.commands.spectrum import print_spectra

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing to save, and an exit would wait for LAPACK
    print_spectra(activations, lam, axis, dtype)


@app.command()
def demo(method: Estimator = Method.erm, seed: Seed = 0) -> None:
    """Size a network for the diabetes table that ships with scikit-learn."""
    from dkjax.commands.demo import run_demo

    run_demo(method.value, seed)


def _collect_garbage_seldom() -> None:
    """Imports and tracing make many lasting objects. Sweeping them, above all at exit, takes a fifth of a run."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def main() -> None:
    _collect_garbage_seldom()
    sys.stdout.reconfigure(errors="backslashreplace")  # pyright: ignore  # The terminal may lack a column's letters.
    try:
        with compilation_cache():
            app()
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"dkjax: {error}")
