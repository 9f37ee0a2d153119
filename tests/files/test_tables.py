from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkjax.files.tables import ReadOptions, read_prediction_table, read_training_table

NAN = np.nan
DATA = Path(__file__).parents[3] / "shared" / "data"
CLEAN = "size,city,price\n1040.5,Zürich,12.25\n,Genève,-7.5\n980,Zürich,3\n"
FEATURES = pd.DataFrame(
    {"size": [1040.5, NAN, 980], "city": pd.Series(["Zürich", "Genève", "Zürich"], dtype=object)}
)
PRICES = [12.25, -7.5, 3]


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def train(save):
    return lambda content, **options: read_training_table(save(content), "y", ReadOptions(**options))


@pytest.fixture
def predict(save):
    def predict(content, numeric, categorical=(), **options):
        return read_prediction_table(save(content), numeric, categorical, ReadOptions(**options))

    return predict


def assert_reads_as_clean(path, **options):
    table = read_training_table(path, "price", ReadOptions(**options))
    pd.testing.assert_frame_equal(table.features.rename(columns=str.lower), FEATURES, check_exact=True)
    assert table.target.tolist() == PRICES
    assert (table.rows_read, table.rows_dropped, table.left_out) == (3, 0, {})
    rows = read_prediction_table(path, ["size"], ["city"], ReadOptions(**options))
    pd.testing.assert_frame_equal(rows, FEATURES, check_exact=True)


def beside_a_feature(name, cells):
    return f"{name},x,y\n" + "".join(f"{cell},{row % 3}.5,{row % 4}\n" for row, cell in enumerate(cells))


SAVED_FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands commas": CLEAN.replace("1040.5", '"1,040.5"'),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1040", "1.040"),
    "thousands spaces": CLEAN.replace("1040", "1\u202f040"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "aligned": ' size  city    price\n1040.5 "Zürich"\t12.25\n ?  Genève  -7.5 \n980 Zürich 3\n',
    "padded cells": CLEAN.replace(",", " , "),
    "capital names": CLEAN.replace("size,city,price", "Size,CITY, Price "),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": CLEAN.replace("\n", "\n\n  \n"),
    "title": "The price of a house, by city\nTarget,price\n,,\n" + CLEAN,
    "padded title": "price,,\n" + CLEAN,
    "margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()) + ",,,,,\n",
    "separator after each row": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    **{word: CLEAN.replace("\n,", f"\n{word},") for word in ["NA", "n/a", "NULL", "?", "-", "#DIV/0!"]},
    **{encoding: CLEAN.encode(encoding) for encoding in ["utf-8-sig", "utf-16", "cp1252"]},
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_read_as_the_clean_file(save, form):
    assert_reads_as_clean(save(SAVED_FORMS[form]))


def test_options_settle_encoding_header_and_missing_values(save):
    assert_reads_as_clean(save(CLEAN.encode("mac_roman")), encoding="mac_roman")
    assert_reads_as_clean(save(CLEAN.split("\n", 1)[1]), names=("size", "city", "price"))
    assert_reads_as_clean(save(CLEAN.replace("\n,", "\nNot Sold,")), missing=("not sold",))
    assert_reads_as_clean(save(CLEAN.replace("\n,", "\n-999.0,")), missing=("-999",))


def test_parquet(tmp_path):
    FEATURES.assign(price=PRICES).set_index("size").to_parquet(tmp_path / "table.parquet")
    assert_reads_as_clean(tmp_path / "table.parquet")


def test_workbook_is_read_from_the_sheet_that_names_the_columns(tmp_path):
    path, table = tmp_path / "table.XLSX", FEATURES.assign(price=PRICES)
    with pd.ExcelWriter(path, engine="openpyxl") as workbook:
        pd.DataFrame({"Notes": ["none"]}).to_excel(workbook, sheet_name="About")
        table.to_excel(workbook, sheet_name="Sales", index=False, startrow=2, startcol=1)
    assert_reads_as_clean(path)
    with pd.ExcelWriter(path, engine="openpyxl", mode="a") as workbook:
        table.head(1).to_excel(workbook, sheet_name="Draft")
    with pytest.raises(ValueError, match=r"'Sales', 'Draft'.*--sheet"):
        assert_reads_as_clean(path)
    assert_reads_as_clean(path, sheet="sales")


@pytest.mark.parametrize(
    ("name", "write", "x"),
    [
        ("table.xlsx", pd.DataFrame.to_excel, [1.234, "12,5"]),
        ("table.parquet", pd.DataFrame.to_parquet, [Decimal("1.234"), Decimal("12.5")]),
    ],
)
def test_stored_values_keep_their_meaning_whatever_the_decimal_mark(tmp_path, name, write, x):
    cells = {"x": x, "on": [True, False], "day": [datetime(2024, 1, 2)] * 2, "y": [1, 2]}
    write(pd.DataFrame(cells), tmp_path / name, index=False)
    table = read_training_table(tmp_path / name, "y", ReadOptions(decimal=","))
    assert table.features.to_dict("list") == {"x": [1.234, 12.5], "on": ["True", "False"]}
    assert table.left_out == {"day": "date"}


@pytest.mark.parametrize("name", ["table.xlsx", "table.parquet", "table.xls"])
def test_a_file_that_is_not_what_its_name_says(save, name):
    with pytest.raises(ValueError, match=name):
        read_training_table(save(CLEAN, name), "price", ReadOptions())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('x,y\n2,1\n"1,040",2.5\n', "Line 3, column 'x': '1,040' is ambiguous.*--decimal"),
        ("x;y\n1.040;1\n2;2\n", "Line 2, column 'x': '1.040' is ambiguous.*--decimal"),
        ("x;y\n1.5;1\n2,5;2\n3.5;2\n", "Line 3, column 'x': '2,5'.*--decimal"),
        ("x,y\n1,1\n2,2\noops,3\n", "Line 4, column 'x': 'oops'.*--missing.*--categorical"),
        ("x,y\nlow,1\nlow,2\nlow,3\n0.5,4\n", "Line 2, column 'x': 'low'"),
        ("x,y\n3 kg,1\n4 kg,2\n", "Line 2, column 'x': '3 kg'"),
        ("x,y\n1,a\n2,b\n", "Line 2, column 'y': 'a' is not a number"),
        ('Title\n\nx,c,y\n1,"a\nb",1\n\n-inf,a,2\n', "Line 7, column 'x': '-inf' is infinite"),
        ("x,y\n1,1e999\n", "Line 2, column 'y': '1e999' is infinite"),
        ("1,2\n3,4\n", "No column is named 'y'.*--names"),
        ("x\tlog y\n1\t2\n3\t4\n", "No column is named 'y'"),
        ("x,x,y\n1,2,3\n", "Columns 1 and 2 are both named 'x'.*--drop"),
        ("x,y,z\n1,2,3\n4,5\n", "Line 3 has 2 of the table's 3 cells"),
        ("x,y\n1,2\n3,4,5\n", "Line 3, column 3: '5' has no name"),
        ("Title\nx,y\n" + "1,2\n" * 200 + "3,4,5\n", "line 203"),
        ('x,y\n1,"2\n3,4\n', "stray quote"),
        ("c,y\na,1\na,2\nTotal,3\n", "Line 4, column 'c': 'Total' marks a row of totals"),
        ("x,y\n1,3\n4,5\n2,4\n8,6\n5,2\n20,20\n", "Line 7, column 'y': '20' is the sum"),
        ("x,y\n1,\n", "'y' has no values"),
        ("x,y\n", "no rows"),
        ("y\n1\n2\n", "no column to predict"),
        ("", "empty"),
        ("x,y\n1\x002,3\n", "Line 2 holds a NUL"),
    ],
    ids=lambda text: text[:24],
)
def test_messages_name_the_cell_and_the_remedy(train, content, message):
    with pytest.raises(ValueError, match=message):
        train(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decimal": ";"}, "--decimal"),
        ({"encoding": "klingon"}, "--encoding"),
        ({"names": ("a", "b", "y")}, "--names gives 3"),
        ({"drop": ("z",)}, "No column is named 'z'"),
        ({"categorical": ("y",)}, "target"),
    ],
)
def test_wrong_options(train, options, message):
    with pytest.raises(ValueError, match=message):
        train("x,y\n1,2\n", **options)


def test_what_settles_a_decimal_mark(train):
    assert train('x,y\n"1,040",1\n', decimal=".").features.x[0] == 1040
    assert train('x,y\n"1,040",1\n', decimal=",").features.x[0] == 1.04
    assert train("x;y\n1,040;2,5\n").features.x[0] == 1.04
    assert train("x,y\n1.040,1\n").features.x[0] == 1.04


def test_rows_without_a_target_are_dropped_and_counted(train):
    table = train("x,Y\n1,5\n2,NA\n,\n3,\n4,6\n")
    assert table.features.x.to_dict() == {0: 1, 1: 4}
    assert (table.target.name, table.target.tolist()) == ("Y", [5, 6])
    assert (table.rows_read, table.rows_dropped) == (4, 2)


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("n", range(1, 13), "identifier"),
        ("", [7, 3, 9], "identifier"),
        ("PatientID", [71, 13, 99, 45, 20], "identifier"),
        ("code", [f"A{row}" for row in range(12)], "identifier"),
        ("when", ["2024-01-31", "31.01.2024", "1/31/24 9:30 PM", "31 Jan 2024"], "date"),
        ("sale_date", [45300, 45410, 45377], "date"),
        (
            "note",
            ["ok", "the scale was not level on this day", "ok", "the bird got away from us"],
            "free text",
        ),
        ("spare", ["", "NA"], "empty"),
    ],
)
def test_columns_left_out(train, name, cells, reason):
    table = train(beside_a_feature(name, cells))
    assert table.left_out == {name or "Unnamed: 0": reason}
    assert list(table.features) == ["x"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("year", list(range(1990, 2002))),
        ("id", [0.5, 0.75, 1.25, 2.5, 3.5]),
        ("store_id", ["7", "12", "7", "12", "7"]),
        ("class", ["1st", "2nd", "3rd", "1st"]),
        ("garage", ["None", "Attached", "None"]),
        ("month", ["May", "June", "May"]),
    ],
)
def test_columns_kept(train, name, cells):
    assert train(beside_a_feature(name, cells)).features[name].tolist() == cells


def test_a_counter_is_kept_when_it_is_the_only_feature(train):
    table = train("day,y\n" + "".join(f"{day},1.5\n" for day in range(9)))
    assert (table.features.day.tolist(), table.left_out) == (list(range(9)), {})


def test_categorical_and_drop(train):
    table = train("zip,a,a,y\n01234,1,1,1\n7.0,2,2,2\n,3,3,3\n", categorical=("ZIP",), drop=("a",))
    pd.testing.assert_frame_equal(table.features, pd.DataFrame({"zip": ["01234", "7", NAN]}, dtype=object))
    assert table.left_out == {"a": "dropped"}


def test_prediction_takes_only_the_columns_asked_for(predict):
    rows = predict("junk,ON ,junk,x\ninf,TRUE,?,2\n", ["X"], ["on"])
    assert list(rows.to_dict("list").items()) == [("X", [2.0]), ("on", ["True"])]


def test_names_that_differ_only_in_case_are_kept_apart(predict):
    assert predict("t,T\n1,2\n", ["T", "t"]).to_dict("list") == {"T": [2], "t": [1]}
    with pytest.raises(ValueError, match="No column is named 't'"):
        predict("T,x\n1,2\n", ["t", "T"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,z\n1,a\n,b\n,\n\nNA,NA\n,\n", [1, NAN, NAN, NAN]),
        ("x\n1\n\n3\n\n", [1, NAN, 3]),
        ('x\n""\n2\n""\n', [NAN, 2, NAN]),
        ("x\n1,5\n2\n", [1.5, 2]),
        ("x,z\n,a\n", [NAN]),
    ],
)
def test_prediction_keeps_rows_of_missing_values(predict, content, expected):
    np.testing.assert_array_equal(predict(content, ["x"]).x, expected)


def test_an_empty_worksheet_row_is_not_a_row_to_predict(tmp_path):
    pd.DataFrame({"x": [1, NAN, NAN, 4], "z": ["a", NAN, "c", "d"]}).to_excel(tmp_path / "t.xlsx", index=False)
    rows = read_prediction_table(tmp_path / "t.xlsx", ["x"], [], ReadOptions())
    np.testing.assert_array_equal(rows.x, [1, NAN, 4])


@given(
    values=st.lists(st.floats(allow_infinity=False), min_size=1, max_size=8),
    label=st.text("abé,;\t\"' \n", max_size=6).map(lambda text: f"k{text}k"),
    form=st.sampled_from([(",", "."), ("\t", "."), (";", ","), (",", ",")]),
)
def test_tables_round_trip_exactly(tmp_path_factory, values, label, form):
    path, (separator, mark) = tmp_path_factory.mktemp("tables") / "table.csv", form
    pd.DataFrame({"x": values, "c": label, "y": 0.5}).to_csv(path, sep=separator, decimal=mark, index=False)
    rows = read_prediction_table(path, ["x"], ["c"], ReadOptions())
    np.testing.assert_array_equal(rows.x, values)
    assert set(rows.c) == {" ".join(label.split())}


@pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not beside this checkout")
@pytest.mark.parametrize(
    ("name", "target", "names", "shape", "left_out"),
    [
        ("wild/winequality-red.csv", "quality", "", (1599, 11), []),
        ("wild/ENB2012_data.xlsx", "Y1", "", (768, 9), []),
        (
            "wild/penguins_raw.csv",
            "Body Mass (g)",
            "",
            (342, 12),
            ["Sample Number", "Individual ID", "Date Egg", "Comments"],
        ),
        ("wild/auto-mpg.data", "mpg", "mpg cyl disp hp weight acc year origin car", (398, 7), ["car"]),
        ("uci/concrete.csv", "compressive_strength", "", (1030, 8), []),
        ("uci/yacht.csv", "residuary_resistance", "", (308, 6), []),
    ],
)
def test_public_tables(name, target, names, shape, left_out):
    table = read_training_table(DATA / name, target, ReadOptions(names=tuple(names.split())))
    assert (table.features.shape, list(table.left_out)) == (shape, left_out)


def test_a_sample_number_that_restarts_for_each_group_is_still_an_identifier(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("Sample Number,x,y\n" + "".join(f"{row % 20 + 1},{row / 7},{row % 9}\n" for row in range(60)))
    assert read_training_table(path, "y", ReadOptions()).left_out == {"Sample Number": "identifier"}
