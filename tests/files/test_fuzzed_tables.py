"""Any file gives the right table or a ValueError that names it, and nothing else."""

import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dkjax.files.tables import ReadOptions, read_prediction_table, read_training_table

EXAMPLES = 50
CELLS = [
    "1",
    "2.5",
    "1,040",
    "-9999",
    "1e999",
    "$5",
    "3 kg",
    "<10",
    "1:30",
    "(7)",
    "-",
    "",
    "NA",
    "TRUE",
    "é",
    "x",
    "y",
]
PIECES = [*CELLS, "Total", "2024-01-31", *',;\t| "\n\r\x00\x0c\ufeff']
TABLE = pd.DataFrame({"x": [1.5, 2, 7], "c": ["a", "b", "a"], "y": [3, 1, 2.5]})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


def assert_read_or_refused(path):
    try:
        table = read_training_table(path, "y", ReadOptions())
        assert np.isfinite(table.target).all()
        assert len(table.features) == len(table.target) == table.rows_read - table.rows_dropped
    except ValueError as error:
        assert_is_ours(error, path)
    try:
        assert not np.isinf(read_prediction_table(path, {"x": ""}, ["y"], ReadOptions())[0].x).any()
    except ValueError as error:
        assert_is_ours(error, path)


def assert_is_ours(error, path):
    """A ValueError from deep inside pandas or NumPy would not tell the user what to do."""
    assert str(error).startswith(str(path))
    frame = error.__cause__.__traceback__
    while frame.tb_next:
        frame = frame.tb_next
    assert frame.tb_frame.f_globals["__name__"].startswith("dkjax"), error


@settings(max_examples=EXAMPLES)
@given(st.sampled_from(["", "x,y\n", "x\tc\ty\n", "x y\n"]), st.lists(st.sampled_from(PIECES), max_size=25))
def test_any_text(folder, header, pieces):
    (folder / "any.csv").write_bytes((header + "".join(pieces)).encode())
    assert_read_or_refused(folder / "any.csv")


@settings(max_examples=EXAMPLES)
@given(st.lists(st.tuples(*[st.sampled_from([*CELLS, 4, 0.5, True, None, "=A1"])] * 2), max_size=7), st.booleans())
def test_any_cells(folder, rows, in_workbook):
    rows = [("x", "y"), *rows]
    if in_workbook:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path := folder / "cells.xlsx")
    else:
        with (path := folder / "cells.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    assert_read_or_refused(path)


@settings(max_examples=EXAMPLES)
@given(st.sampled_from(["xlsx", "parquet"]), st.floats(0, 1, exclude_max=True), st.binary(max_size=6))
def test_any_damage(folder, suffix, place, garbage):
    whole = io.BytesIO()
    (TABLE.to_excel if suffix == "xlsx" else TABLE.to_parquet)(whole, index=False)
    start = int(place * whole.tell())
    rest = garbage + whole.getvalue()[start + len(garbage) :] if garbage else b""
    (folder / f"damaged.{suffix}").write_bytes(whole.getvalue()[:start] + rest)
    assert_read_or_refused(folder / f"damaged.{suffix}")


@settings(max_examples=EXAMPLES)
@given(
    rows=st.lists(
        st.tuples(st.integers(-(10**9), 10**9), st.text('ab ,;\t|"', max_size=5)), min_size=1, max_size=6
    ),
    separator=st.sampled_from(",;\t|"),
    notation=st.sampled_from([",.", ".,", " ,", "'."]),
    unit=st.sampled_from(["{}", "{} kg", "{}%", "${}", "{} €"]),
    title=st.sampled_from(["", "Values of x, by y\n\n", "x\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_table_as_people_write_it_is_read_exactly(folder, rows, separator, notation, unit, title, encoding):
    def written(cents):
        return unit.format(f"{cents / 100:,.2f}".translate(str.maketrans(",.", notation)))

    with (folder / "written.csv").open("w", encoding=encoding, newline="") as file:
        file.write(title)
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL)
        writer.writerows([("x", "y"), *((written(cents), f"é{text}\né") for cents, text in rows)])
    table, _ = read_prediction_table(folder / "written.csv", {"x": unit.format("").strip()}, ["y"], ReadOptions())
    assert table.x.tolist() == [cents / 100 for cents, _ in rows]
    assert table.y.tolist() == [" ".join(f"é{text} é".split()) for _, text in rows]
