"""What a column means, to the command and to `Regressor` alike."""

import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dkjax as dk
from dkjax.commands.predict import predict_table
from dkjax.files.tables import ReadOptions, read_training_table
from dkjax.regression import encoding
from dkjax.regression.encoding import Encoding
from dkjax.regression.frames import training_frame
from tests.files.test_releases import FRAME, SAVED

ROWS = np.arange(42)
TABLE = pd.DataFrame(
    {
        "side": np.resize(["Up", "up", "Down", "Up", "Down", None], 42),
        "flag": ROWS % 4 < 2,
        "mass": [f"{row % 7} kg" for row in ROWS],
        "who": [f"P{row}" for row in ROWS],
    }
)
Y = 10.0 * TABLE.flag + ROWS % 7


def regressor(**settings):
    return dk.Regressor(hidden=(8,), radius=4.0, steps=300, random_state=0, **settings)


@pytest.fixture(scope="module")
def fitted():
    return regressor(impute=True).fit(TABLE, Y)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$5", "$1,200.50", "-$3", "($2)"], [5, 1200.5, -3, -2]),
        (["5,5 €", "1.200,25 €"], [5.5, 1200.25]),
        (["12%", "7.5 %", "0"], [12, 7.5, 0]),
        ([" 36 months", "60 months", "1 month"], [36, 60, 1]),
        (["3 kg", "4.5kg", "NA"], [3, 4.5, np.nan]),
        (["3:25", "0:59.5", "1:02:03"], [205, 59.5, 3723]),
        (["<10", "10-20", "20+"], ["<10", "10-20", "20+"]),
        (["1", "2", "3", "4+"], ["1", "2", "3", "4+"]),
        (["< 1 year", "1 year", "2 years", "10+ years"], ["< 1 year", "1 year", "2 years", "10+ years"]),
        (["1 day", "1 week"], ["1 day", "1 week"]),
        (["Up", "up", "UP ", "Up", "Up.", "down"], ["Up"] * 5 + ["down"]),
        ([str(10**18 + 1), str(10**18 + 2)], [str(10**18 + 1), str(10**18 + 2)]),
        (["2024-01-31", "2024-02-01"], "date"),
        ([f"{n} {name} Street" for n, name in enumerate("ABCDEFGHIJKL")], "free text"),
    ],
    ids=str,
)
def test_a_file_and_a_frame_give_a_column_the_same_meaning(tmp_path, cells, expected):
    copies = 1 if isinstance(expected, str) else 3
    frame = pd.DataFrame({"c": cells * copies, "x": 0.5})
    frame.assign(y=1).to_csv(tmp_path / "table.csv", index=False)
    from_file, from_frame = (
        read_training_table(tmp_path / "table.csv", "y", ReadOptions()),
        training_frame(frame, True),
    )
    if isinstance(expected, str):
        assert (from_file.left_out, from_frame.notes) == ({"c": expected}, [f"Left out 'c' ({expected})."])
    else:
        np.testing.assert_equal(
            [from_file.features.c.tolist(), from_frame.table.c.tolist()], [expected * copies] * 2
        )
        assert (from_file.units, from_file.notes) == (from_frame.units, from_frame.notes)


def test_a_frames_dtypes_are_taken_at_their_word():
    frame = pd.DataFrame({"step": ROWS, "gene": pd.Categorical(["AA", "Aa", "aa"] * 14)})
    pd.testing.assert_frame_equal(training_frame(frame, False).table, frame)


def test_a_fit_says_how_it_read_the_columns(fitted):
    assert fitted.encoding_.categories == [["", "Down", "Up"], None, None, []]
    assert fitted.sizing_.notes[-3:] == [
        "Left out 'who' (identifier).",
        "In 'side', read 'up' as 'Up'.",
        "Read 'mass' as numbers in the unit 'kg'.",
    ]


def test_any_spelling_of_a_category_is_predicted_alike(fitted):
    other = TABLE.assign(side=TABLE.side.str.upper(), who="new")
    np.testing.assert_array_equal(fitted.predict(other), fitted.predict(TABLE))
    assert not fitted.unfamiliar(other).any()


def test_a_row_alone_is_predicted_as_in_a_batch(fitted):
    lines = ["side,flag,mass,who", ",True,3 kg,", "up,,2 kg,a", "Down,False,,b"]
    together = fitted.predict(pd.read_csv(io.StringIO("\n".join(lines))))
    alone = [fitted.predict(pd.read_csv(io.StringIO(f"{lines[0]}\n{line}")))[0] for line in lines[1:]]
    np.testing.assert_allclose(alone, together, atol=1e-5)
    assert together[[0, 2]] == pytest.approx([13, 3], abs=1)


def test_a_missing_category_needs_no_imputing_and_a_gap_keeps_true_and_false():
    table = TABLE.assign(flag=TABLE.flag.astype(object).mask(ROWS == 0))
    new = TABLE[:3].assign(side=np.nan)
    assert regressor().fit(table, Y).predict(new)[1:] == pytest.approx(Y[1:3].tolist(), abs=1.5)


def test_a_saved_model_remembers_its_units(fitted, tmp_path):
    dk.save(fitted, tmp_path / "model")
    with pytest.raises(ValueError, match="'3 lb' is not in the unit of training, 'kg'"):
        dk.load(tmp_path / "model").predict(TABLE.assign(mass="3 lb"))


def test_the_command_predicts_in_the_models_units_without_the_columns_left_out(fitted, tmp_path, capfd):
    dk.save(fitted, tmp_path / "model")
    (tmp_path / "new.csv").write_text("mass;flag;side\n0,0 kg;TRUE;UP\n1,0 kg;true;up\n")
    predict_table(tmp_path / "model", tmp_path / "new.csv", ReadOptions(), None)
    out, err = capfd.readouterr()
    np.testing.assert_allclose(pd.read_csv(io.StringIO(out)).prediction, fitted.predict(TABLE[:2]), rtol=1e-6)
    assert err == "dkjax: Read 'mass' as numbers in the unit 'kg'.\n"


def test_an_old_model_keeps_categories_that_differ_only_in_case():
    model = dk.load(SAVED / "v1" / "regressor_erm.safetensors")
    before = model.predict(FRAME)
    model.encoding_ = replace(model.encoding_, categories=[None, ["Up", "up"]])
    np.testing.assert_array_equal(model.predict(FRAME.replace({"down": "Up"})), before)


@pytest.mark.parametrize("value", [1e45, -3.4e38, 1.7e308])
def test_a_huge_value_is_named(fitted, value):
    with pytest.raises(ValueError, match=r"Row 1, column 'mass'.* standard deviations"):
        fitted.predict(TABLE[:2].assign(mass=[1, value]))


@pytest.mark.parametrize("unit", [1e160, 1e-170, 1e300])
def test_a_column_in_extreme_units_gives_the_same_inputs(random, unit):
    x = random.normal(3, 2, (50, 2))
    table = pd.DataFrame(x * unit)
    np.testing.assert_allclose(Encoding.of(table).encode(table), (x - x.mean(axis=0)) / x.std(axis=0), atol=1e-6)


def test_column_names_of_mixed_types(fitted):
    table = TABLE.set_axis([0, "flag", 2.5, ("a", 1)], axis="columns")
    np.testing.assert_array_equal(regressor(impute=True).fit(table, Y).predict(table), fitted.predict(TABLE))


def test_predicting_holds_one_batch_of_indicators_at_a_time(monkeypatch):
    table = pd.DataFrame({"kind": pd.Categorical(np.arange(20_000) % 200)})
    model, y = regressor().fit(table[:400], np.arange(400) % 2), np.arange(20_000) % 2

    def outputs():
        return [
            *model.predict(table, return_std=True),
            *model.predict_interval(table),
            model.log_likelihood(table, y),
        ]

    whole = outputs()
    monkeypatch.setattr(encoding, "BATCH_CELLS", 1)
    tracemalloc.start()
    in_batches = outputs()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(in_batches, whole)
    assert peak < 6e6  # All the inputs at once take 16 MB.


@pytest.mark.parametrize("column", ["x", "y"])
def test_a_code_for_a_missing_value_stops_a_fit_from_python(random, column):
    table = pd.DataFrame(random.standard_normal((9, 2)), columns=["x", "y"])
    table.loc[3, column] = -9999
    with pytest.raises(ValueError, match=rf"Row 3, column '{column}': '-9999'.*NaN.*not_missing=\[-9999\]"):
        dk.Regressor().fit(table[["x"]], table.y)
    with pytest.raises(ValueError, match="needs 10 independent rows"):  # the next check, which spares the training
        dk.Regressor().fit(table[["x"]], table.y, not_missing=[-9999])
