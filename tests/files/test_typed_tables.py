"""Workbooks and Parquet files, whose cells have types of their own."""

import re
import tracemalloc
import zipfile
from datetime import time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest

from dkjax.files.tables import ReadOptions, read_prediction_table, read_training_table

ROWS = [["site", "x", "y"], ["north", 1.5, 2], [None, 2.5, 4], ["south", 3.5, 7], ["south", 0.5, 1]]


@pytest.fixture
def sheet():
    sheet = openpyxl.Workbook().active
    for row in ROWS:
        sheet.append(row)
    return sheet


@pytest.fixture
def train(tmp_path):
    def train(table, **options):
        if isinstance(table, dict):
            pd.DataFrame({"y": np.arange(6.0) % 4} | table).to_parquet(path := tmp_path / "table.parquet")
        else:
            table.parent.save(path := tmp_path / "table.xlsx")
        return read_training_table(path, "y", ReadOptions(**options))

    return train


def test_merged_cells_are_filled(sheet, train):
    sheet.merge_cells("A2:A3")
    assert train(sheet).features.site.tolist() == ["north", "north", "south", "south"]


def test_a_formula_without_a_value_is_an_error_only_where_it_is_used(sheet, train, tmp_path):
    sheet["B3"] = "=B2+1"
    with pytest.raises(ValueError, match=r"Row 3, column 'x'.* formula with no stored value"):
        train(sheet)
    assert train(sheet, drop=("x",)).left_out == {"x": "dropped"}
    with pytest.raises(ValueError, match="formula"):
        read_prediction_table(tmp_path / "table.xlsx", {"x": ""}, [], ReadOptions())


@pytest.mark.parametrize("is_computed", [True, False])
def test_a_formulas_zero_is_a_value_only_if_it_was_computed(sheet, tmp_path, is_computed):
    """XlsxWriter stores 0 with every formula, and asks the spreadsheet program to compute them all."""
    sheet["B3"] = "=B2-1.5"
    sheet.parent.calculation.fullCalcOnLoad = None if is_computed else True
    sheet.parent.save(tmp_path / "draft.xlsx")
    with zipfile.ZipFile(tmp_path / "draft.xlsx") as draft, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as book:
        for name in draft.namelist():
            book.writestr(name, re.sub(rb"</f><v ?/>|</f><v></v>", b"</f><v>0</v>", draft.read(name)))
    if is_computed:
        assert read_training_table(tmp_path / "t.xlsx", "y", ReadOptions()).features.x.tolist() == [
            1.5,
            0,
            3.5,
            0.5,
        ]
    else:
        with pytest.raises(ValueError, match=r"Row 3, column 'x'.* formula with no stored value"):
            read_training_table(tmp_path / "t.xlsx", "y", ReadOptions())


def test_hidden_rows_are_used_and_counted(sheet, train):
    sheet.row_dimensions[3].hidden = sheet.row_dimensions[4].hidden = sheet.row_dimensions[99].hidden = True
    table = train(sheet)
    assert (table.target.tolist(), table.notes) == ([2, 4, 7, 1], ["Used 2 hidden rows of the sheet 'Sheet'."])


def test_a_far_cell_costs_no_memory(sheet, train):
    sheet["R1048576"] = " "
    assert train(sheet).rows_read == 4
    sheet["XFD1048576"] = 1
    tracemalloc.start()
    with pytest.raises(ValueError, match="Row 1048576, column 16384: '1' has no name"):
        train(sheet)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2e7


def test_a_workbooks_durations_are_seconds(sheet, train):
    for row, duration in enumerate([time(0, 3, 25), timedelta(hours=25), timedelta(seconds=1.5), time(1)], 2):
        sheet.cell(row, 2).value, sheet.cell(row, 2).number_format = duration, "[h]:mm:ss"
    assert train(sheet).features.x.tolist() == [205, 90_000, 1.5, 3600]


@pytest.mark.parametrize("options", [{}, {"categorical": ("code",)}])
def test_long_codes_stay_distinct(train, options):
    codes = pd.array([10**18 + 1, 10**18 + 2] * 2 + [None, 10**18 + 1], "Int64")
    assert train({"code": codes}, **options).features.code.value_counts().to_dict() == {
        str(10**18 + 1): 3,
        str(10**18 + 2): 2,
    }


def test_signed_hashes_stay_distinct(train):
    codes = [-(10**18) - 1, -(10**18) - 2, 5] * 2
    assert train({"code": codes}).features.code.tolist() == [str(code) for code in codes]


def test_an_escaped_line_break_is_a_space(sheet, train):
    sheet["A2"] = "far_x000D_\nnorth"
    assert train(sheet).features.site.iloc[0] == "far north"


def test_a_categorical_of_integers_holds_categories(train):
    assert train({"zone": pd.Categorical([7, 3] * 3)}).features.zone.tolist() == ["7", "3"] * 3


def test_binary_and_nested_columns_are_left_out(train):
    table = train({"x": [1.5, 2] * 3, "blob": [b"\xff\x00"] * 6, "tags": [[1, 2]] * 6, "pair": [{"a": 1}] * 6})
    assert table.left_out == dict.fromkeys(["blob", "tags", "pair"], "binary or nested")


def test_a_code_is_matched_in_single_precision(train):
    columns = {"x": np.float32([1.5, -999.9, 2, 3, 4, 5])}
    with pytest.raises(ValueError, match=r"--missing -999\.9 "):
        train(columns)
    np.testing.assert_array_equal(train(columns, missing=("-999.9",)).features.x, [1.5, np.nan, 2, 3, 4, 5])


def test_parquet_durations_are_seconds(train):
    seconds = [205, 86_400, -5, 0.25, np.nan, 0]
    laps = pd.to_timedelta(["205 s", "1 day", "-5 s", "250 ms", None, "0 s"])
    np.testing.assert_array_equal(train({"lap": laps}).features.lap, seconds)
