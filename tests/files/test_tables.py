from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dkjax.files.tables import ReadOptions, read_prediction_table, read_training_table

NAN = np.nan
CLEAN = "size,city,price\n1040.5,Zürich,12.25\n,Genève,-7.5\n980,Zürich,3\n"
FEATURES = pd.DataFrame({"size": [1040.5, NAN, 980], "city": ["Zürich", "Genève", "Zürich"]})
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
        units = numeric if isinstance(numeric, dict) else dict.fromkeys(numeric, "")
        return read_prediction_table(save(content), units, categorical, ReadOptions(**options))[0]

    return predict


def assert_reads_as_clean(path, **options):
    table = read_training_table(path, "price", ReadOptions(**options))
    pd.testing.assert_frame_equal(
        table.features.rename(columns=str.lower).reset_index(drop=True), FEATURES, check_exact=True
    )
    assert table.target.tolist() == PRICES
    assert (table.rows_read, table.rows_dropped, table.left_out) == (3, 0, {})
    rows, _ = read_prediction_table(path, {"size": ""}, ["city"], ReadOptions(**options))
    pd.testing.assert_frame_equal(rows.reset_index(drop=True), FEATURES, check_exact=True)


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
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "group names": "house,,price\n" + CLEAN,
    "units": CLEAN.replace("price\n", "price\nm2,,[CHF]\n"),
    "units and a rule": CLEAN.replace("price\n", "price\n1/s,-,%\n----,----,-----\n"),
    "markdown": "".join(
        f"| {line} |\n" for line in CLEAN.replace("price", "price\n--,:-:,--").replace(",", " | ").splitlines()
    ),
    "short rule": CLEAN.replace("price\n", "price\n---------------\n"),
    "boxed": "+--+--+--+\n".join(["", *(f"| {line.replace(',', ' | ')} |\n" for line in CLEAN.splitlines()), ""]),
    "dash for minus": CLEAN.replace("-", "\u2013"),
    "invisible marks": CLEAN.replace("980,Zürich", "\u200e980,Zürich\u200b"),
    "accountant's minus": CLEAN.replace("-7.5", "(7.5)"),
    "trailing minus": CLEAN.replace("-7.5", "7.5-"),
    "full-width digits": CLEAN.replace("980", "\uff19\uff18\uff10"),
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
        ("x,y\n3 kg,1\n4 kg,2\n500 g,3\n", "Line 4, column 'x': '500 g' has another unit"),
        ("x,y\n3,1\n4,2\n5k,3\n", "Line 4, column 'x': '5k' has another unit"),
        ("x,y\n0.5,1\n1.5,2\n<0.1,3\n", "Line 4, column 'x': '<0.1' is not a number"),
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
        ("c,y\nTOTAL,3\na,1\nb,2\n", "Line 2, column 'c': 'TOTAL' marks a row of totals"),
        ("c,y\na,1\nb,2\nTotal,3\na,4\nb,2\nTotal,6\n", "Line 4, column 'c': 'Total' marks a row of totals"),
        ("x,y\n1,3\n4,5\n2,4\n8,6\n5,2\n20,20\n", "Line 7, column 'y': '20.0' is the sum"),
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
    assert train('x,y\n"1,040",1\n', decimal=".").features.x.iloc[0] == 1040
    assert train('x,y\n"1,040",1\n', decimal=",").features.x.iloc[0] == 1.04
    assert train("x;y\n1,040;2,5\n").features.x.iloc[0] == 1.04
    assert train('x,y\n"1,040","2,000.5"\n').features.x.iloc[0] == 1040
    assert train('x,y\n"$1,040",1\n').features.x.iloc[0] == 1040
    assert train("x,y\n1.040,1\n").features.x.iloc[0] == 1.04


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([" $ 1,200.50 ", " $ -   ", " $ (5.00)", "($7.25)"], [1200.5, 0, -5, -7.25]),
        (["1.200,50 €", "- €", "-5,00 €"], [1200.5, 0, -5]),
        (["Rs. 1,00,000", "Rs. 2,50,000.5", "Rs. 500"], [100_000, 250_000.5, 500]),
    ],
)
def test_money_as_spreadsheets_write_it(train, cells, expected):
    assert train("x\ty\n" + "".join(f"{cell}\t1\n" for cell in cells)).features.x.tolist() == expected


def test_rows_without_a_target_are_dropped_and_counted(train):
    table = train("x,Y\n1,5\n2,NA\n,\n3,\n4,6\n")
    assert table.features.x.to_dict() == {2: 1, 6: 4}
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
        ("surgery", ["Total", "Partial", "Total"]),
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
    pd.testing.assert_frame_equal(table.features.reset_index(drop=True), pd.DataFrame({"zip": ["01234", "7", NAN]}))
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
    rows, _ = read_prediction_table(tmp_path / "t.xlsx", {"x": ""}, [], ReadOptions())
    np.testing.assert_array_equal(rows.x, [1, NAN, 4])


@given(
    values=st.lists(st.floats(allow_infinity=False), min_size=1, max_size=8),
    label=st.text("abé,;\t\"' ", max_size=6).map(lambda text: f"k{text}\nk"),
    form=st.sampled_from([(",", "."), ("\t", "."), (";", ","), (",", ",")]),
)
@example(values=[1.0], label="k,,\nk", form=(",", "."))
def test_tables_round_trip_exactly(tmp_path_factory, values, label, form):
    path, (separator, mark) = tmp_path_factory.mktemp("tables") / "table.csv", form
    pd.DataFrame({"x": values, "c": label, "y": 0.5}).to_csv(path, sep=separator, decimal=mark, index=False)
    rows, _ = read_prediction_table(path, {"x": ""}, ["c"], ReadOptions())
    np.testing.assert_array_equal(rows.x, values)
    assert set(rows.c) == {" ".join(label.split())}


def test_a_sample_number_that_restarts_for_each_group_is_still_an_identifier(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("Sample Number,x,y\n" + "".join(f"{row % 20 + 1},{row / 7},{row % 9}\n" for row in range(60)))
    assert read_training_table(path, "y", ReadOptions()).left_out == {"Sample Number": "identifier"}


def test_stray_quotes_do_not_merge_rows(train):
    rows = "".join(f'{row}.5\t"deep\t1\n{row}.25\t5 in"\t2\n' for row in range(20))
    with pytest.raises(ValueError, match="Line 2 opens a quote that closes on line 3"):
        train("x\tc\ty\n" + rows)


@pytest.mark.parametrize(
    "content",
    [
        'x,c,y\n1,"big,2\n3,b",4\n',
        'x, c, y\n1, "big, 2\n3, b", 4\n',
        'x,c,y\n1,"big,NA\n\n7,a,8\n3,b",4\n',
        'x,c,y\n1,"big,2\n5,a,6\noops,a,6\n5,a,6\n3,b",4\n',
        'x,c,d,y\n1,a,"b,2\n3,c",d,\n',
        'x,c,d,y\n1,"u,v","big,2\n3,w,b",4\n',
    ],
)
def test_stray_quotes_are_found_wherever_they_lie(train, content):
    with pytest.raises(ValueError, match="Line 2 opens a quote"):
        train(content)


@pytest.mark.parametrize(
    "cell", ["k,,\nk", "Flat 1,High St\nLeeds,UK", "Cost 1,000\nbut good,really", "a,b,c,d\ne,f,g,h", "1,2\n3\n4,5"]
)
def test_a_quoted_cell_may_hold_commas_and_line_breaks(predict, cell):
    rows = predict(f'x,c,y\n1,"{cell}",2\n3,b,4\n', ["x", "y"], ["c"])
    assert rows.to_dict("list") == {"x": [1, 3], "y": [2, 4], "c": [cell.replace("\n", " "), "b"]}


def test_prose_may_span_lines(train):
    table = train('x,c,y\n1,"Main St, 4\nBern, CH",2\n7,"a\nb",3\n')
    assert table.features.c.tolist() == ["Main St, 4 Bern, CH", "a b"]


@pytest.mark.parametrize("cell", [";y;", "a;y;b;c;d", "a|y|b", "a y b c", "k" * 200_000], ids=lambda cell: cell[:9])
@pytest.mark.parametrize("copies", [1, 6])
def test_no_cell_is_taken_for_the_header(train, cell, copies):
    table = train("x,c,y\n" + f"1.5,{cell},2\n" * copies + "2.5,b,3\n")
    assert table.target.tolist() == [2] * copies + [3]


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "Москва"), ("shift_jis", "東京"), ("gbk", "北京")])
def test_an_assumed_encoding_is_named(train, encoding, word):
    content = f"c,y\n{word},1\nb,2\n".encode(encoding)
    [note] = train(content).notes
    assert note.startswith("Read the text as ") and "--encoding" in note
    table = train(content, encoding=encoding)
    assert (table.features.c.iloc[0], table.notes, train(f"c,y\n{word},1\n").notes) == (word, [], [])
    with pytest.raises(ValueError, match=r"No column is named 'y'.*--encoding"):
        train(f"c,{word}\n1,2\n".encode(encoding))


@pytest.mark.parametrize(
    "row", ["kg,,mm", "-,-,-", "---,===,---", "(1/s),text,%", "(M2),,t CO2", "10³ t,,per 100k"]
)
def test_a_row_of_units_or_dashes_is_skipped_and_named(train, predict, row):
    content = f"x,c,y\n{row}\n1,a,2\n3,b,4\n"
    table = train(content)
    assert (table.rows_read, table.notes) == (2, ["Skipped line 2, a row of units or dashes."])
    assert predict(content, ["x"]).x.tolist() == [1, 3]


@pytest.mark.parametrize("row", ["NA,NA", "-,a", "?,new", ","])
def test_a_first_row_of_missing_values_is_predicted(predict, row):
    np.testing.assert_array_equal(predict(f"x,c\n{row}\n1,a\n3,b\n", ["x"], ["c"]).x, [NAN, 1, 3])


def beside_noise(column, **more):
    noise = np.random.default_rng(0).normal(50, 10, (len(column), 2)).round(2)
    return pd.DataFrame({"x": noise[:, 0], "y": noise[:, 1], "z": column} | more).to_csv(index=False)


@pytest.mark.parametrize(
    ("columns", "code", "cells"),
    [
        ({"column": [3, -200, *range(20)], "w": [-200, -200, *range(5, 25)]}, "-200", "1 in 'z', 2 in 'w'"),
        ({"column": [3.5, -999.9, *range(20)]}, "-999.9", "1 in 'z'"),
        ({"column": [5, 3, *range(20)], "y": [7, -9999, *range(0, 200_000, 10_000)]}, "-9999", "1 in 'y'"),
        ({"column": [5, 3, *range(20)], "y": [7, 9999, *range(20)]}, "9999", "1 in 'y'"),
        ({"column": [3, 9999, 9999, *range(19)]}, "9999", "2 in 'z'"),
        ({"column": [3, 65535, 65535, *range(19)]}, "65535", "2 in 'z'"),
        ({"column": [3.5, -999.25, *range(20)]}, "-999.25", "1 in 'z'"),
        ({"column": [5, 3, *range(20)], "y": [7, -32768, *range(20)]}, "-32768", "1 in 'y'"),
        ({"column": [3, -9999, -8888, *range(19)]}, "-9999", "1 in 'z'"),
        ({"column": [3, 999, 999, 998, 997, *range(17)]}, "999", "2 in 'z'"),
    ],
)
def test_a_code_for_a_missing_value_stops_the_fit(train, columns, code, cells):
    content = beside_noise(**columns)
    with pytest.raises(ValueError, match=rf"Line 3, column '[yz]': '{code}'.*{cells}.*--missing {code} "):
        train(content)
    table = train(content, missing=(code,))
    assert table.rows_dropped + table.features.isna().sum().sum() == content.count(code)
    assert train(content, not_missing=(float(code),)).features.shape[0] == 22


@pytest.mark.parametrize(
    "column",
    [
        [-1, 1] * 10,
        [-1, 0, 1] * 7,
        [0, 0, *range(60, 80)],
        [-50, *range(20)],
        [*range(3, 23), 99999],
        range(-99, 9),
        [0, 0.01, 0.1, 1, 10, 100] * 3,
    ],
)
def test_ordinary_extremes_are_not_taken_for_codes(train, column):
    assert train(beside_noise(column)).features.z.tolist() == list(column)


def test_one_large_loss_is_not_taken_for_a_code(train):
    profits = [-50, *range(-5, 15)]
    assert train(beside_noise(range(3, 24), y=profits)).target.tolist() == profits


def test_too_many_columns_are_refused_before_any_is_read(train, monkeypatch):
    monkeypatch.setattr("pandas.read_csv", None)
    with pytest.raises(ValueError, match="10,001 inputs"):
        train(",".join(f"x{i}" for i in range(10_001)) + ",y\n" + "1," * 10_001 + "2\n")


@pytest.mark.parametrize(
    ("unit", "cells", "expected"),
    [("kg", "3 kg\n4kg", [3, 4]), ("kg", "3\n4", [3, 4]), ("", "TRUE\nfalse", [1, 0]), ("%", "12\n0.5", [12, 0.5])],
)
def test_prediction_reads_numbers_in_the_unit_of_training(predict, unit, cells, expected):
    assert predict(f"x\n{cells}\n", {"x": unit}).x.tolist() == expected


@pytest.mark.parametrize(("unit", "cell"), [("kg", "3 lb"), ("", "12%"), ("%", "0.12")])
def test_prediction_refuses_another_unit(predict, unit, cell):
    with pytest.raises(ValueError, match=f"Line 2, column 'x': '{cell}' is not in the unit of training"):
        predict(f"x\n{cell}\n", {"x": unit})
