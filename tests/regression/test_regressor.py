import io
import pickle
from dataclasses import replace
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure

import dkjax as dk
from dkjax.display.report import report
from dkjax.display.summary import facts
from dkjax.regression.encoding import Encoding

QUICK = {"start": (16, 16), "steps": 300, "random_state": 0}
NOISE = 0.1


def table(seed, rows=500):
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, (rows, 3))
    return x, 2 * np.abs(x[:, 0]) + x[:, 1] + NOISE * random.standard_normal(rows)


def rmse(model, x, y):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


@pytest.fixture(scope="module")
def fitted():
    return dk.Regressor(**QUICK).fit(*table(0))


def test_a_simple_function_gets_a_small_network_and_an_honest_error(fitted):
    sizing, true_error = fitted.sizing_, rmse(fitted, *table(1, 5000))
    assert true_error < 1.2 * NOISE
    assert sizing.errors["small"] == pytest.approx(true_error, rel=0.2)
    assert sizing.errors["linear"] == pytest.approx((1 / 3 + NOISE**2) ** 0.5, rel=0.15)
    assert list(fitted.network_.hidden) == sizing.chosen == np.ceil(sizing.dof).tolist()
    assert fitted.network_.parameters < sizing.parameters["wide"] / 2


def test_pure_noise_is_not_reported_as_learned(random):
    sizing = dk.Regressor(**QUICK).fit(table(0)[0], random.standard_normal(500)).sizing_
    assert 0.85 < sizing.errors["small"] < 1.15


def test_conformal_intervals_cover(fitted):
    x, y = table(1, 5000)
    low, high = fitted.predict_interval(x, level=0.9)
    assert 0.85 < np.mean((low <= y) & (y <= high)) < 0.97
    with pytest.raises(ValueError, match="too few"):
        fitted.predict_interval(x, level=0.9999)
    assert fitted.predict(x, return_std=True)[1] == pytest.approx(NOISE, rel=0.3)
    assert fitted.log_likelihood(x, y).mean() == pytest.approx(-np.log(NOISE * (2 * np.pi * np.e) ** 0.5), abs=0.2)


@pytest.mark.parametrize("unit", [1e-160, 1e-9, 1e160])
def test_units_and_a_column_target_give_the_same_fit(fitted, unit):
    x, y = table(0)
    model = dk.Regressor(**QUICK).fit(x * unit, y[:, None] * unit)

    def outputs(model, x):
        return np.array([*model.predict(x, return_std=True), *model.predict_interval(x)])

    np.testing.assert_allclose(outputs(model, x * unit) / unit, outputs(fitted, x)[..., None], atol=0.02)
    assert {name: e / unit for name, e in model.sizing_.errors.items()} == pytest.approx(
        fitted.sizing_.errors, 0.05
    )
    density = model.log_likelihood(x * unit, y * unit).mean() + np.log(unit)
    assert density == pytest.approx(fitted.log_likelihood(x, y).mean(), abs=0.05)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_saved_regressor_holds_no_row_or_target_and_predicts_the_same(fitted, tmp_path, pickled):
    x, y = table(0)
    dk.save(fitted, tmp_path / "model")
    content = pickle.dumps(fitted) if pickled else (tmp_path / "model").read_bytes()
    loaded = pickle.loads(content) if pickled else dk.load(tmp_path / "model")
    rows = np.column_stack([x, y, fitted.encoding_.encode(pd.DataFrame(x)), fitted.target_.standardise(y[:, None])])
    cells = [*rows.ravel(), *rows.astype("f").ravel(), *fitted.sizing_.predicted.ravel()]
    assert sum(cell.tobytes() in content for cell in cells) <= 9  # each column's least, greatest and middle value
    assert loaded.sizing_.observed is None and repr(loaded.sizing_) == repr(fitted.sizing_)
    np.testing.assert_array_equal(loaded.predict_interval(x), fitted.predict_interval(x))
    np.testing.assert_array_equal(loaded.log_likelihood(x, y), fitted.log_likelihood(x, y))
    assert dk.plots.calibration(loaded, Figure().add_subplot()).lines[0].get_ydata()[
        9
    ] == fitted.conformal_.coverage(0.5)
    with pytest.raises(ValueError, match="pass X= and y="):
        dk.plots.predicted(loaded)
    points = dk.plots.predicted(loaded, Figure().add_subplot(), X=x, y=y).collections[0].get_offsets()
    np.testing.assert_array_equal(points, np.column_stack([y, fitted.predict(x)]))


def test_dollar_signs_in_names_are_not_read_as_formulas(fitted):
    name = r"$\frac{a$"
    analysis = replace(fitted.sizing_.analysis, layers={name: fitted.sizing_.analysis.layers["hidden1"]})
    for plot in (dk.plots.spectrum, dk.plots.dof, partial(dk.plots.bias_variance, n=500, noise=NOISE)):
        figure, svg = Figure(), io.StringIO()
        plot(analysis, figure.add_subplot())
        with rc_context({"svg.fonttype": "none"}):
            figure.savefig(svg, format="svg")
        assert name in svg.getvalue()
    x, y = table(0)
    found = facts(fitted, pd.DataFrame(x, columns=[f"{name}1", "b", "c"]), pd.Series(y, name=name), 500, 0, {})
    page = report(found, fitted)
    assert f"<h1>Predicting {name}</h1>" in page and f"<td>{name}1<" in page


def test_a_constant_column_is_ignored_and_a_constant_target_returned():
    x, y = table(0)
    x[:, 2] = np.resize([0.3, 0.1 + 0.2], 500)
    model = dk.Regressor(**QUICK).fit(x, y)
    np.testing.assert_array_equal(model.predict(x), model.predict(x + np.array([0, 0, 5])))
    np.testing.assert_allclose(dk.Regressor(**QUICK).fit(x, np.full(500, 0.3)).predict(x), 0.3)


def test_a_full_layer_is_trained_again_wider():
    x, _ = table(0)
    y = np.abs(x).sum(axis=1)
    model = dk.Regressor(start=(3,), steps=300, random_state=0).fit(x, y)
    assert model.sizing_.trained[0] >= 6
    assert rmse(model, x, y) < 0.5 * y.std()


def test_no_layer_is_widened_past_the_training_rows():
    x, _ = table(0, rows=10)  # a fold trains on eight, so six units cannot double
    stages = []
    model = dk.Regressor(start=(3,), steps=300, random_state=0)
    model.fit(x, np.abs(x).sum(axis=1), progress=lambda stage, _: stages.append(stage))
    assert stages.count("starting again wider") == 1


def test_categories_and_missing_numbers():
    x, y = table(0)
    frame = pd.DataFrame({"a": x[:, 0], "side": np.where(x[:, 1] > 0, "up", "down")})
    y += np.sign(x[:, 1]) - x[:, 1]
    frame.loc[3, "a"] = np.nan
    with pytest.raises(ValueError, match=r"'a' holds a NaN.*row 3"):
        dk.Regressor(**QUICK).fit(frame, y)
    model = dk.Regressor(impute=True, **QUICK).fit(frame, y)
    new = pd.DataFrame({"a": [0.5, 0.5, np.nan, frame.a.median(), 9], "side": ["up", "down", "up", "up", "left"]})
    predicted = model.predict(new)
    assert predicted[:2] == pytest.approx([2, 0], abs=0.1)
    assert predicted[2] == predicted[3]
    assert model.unfamiliar(new).sum(axis=1).tolist() == [0, 0, 0, 0, 2]


def test_columns_keep_their_meaning_whatever_pandas_makes_of_them():
    x, _ = table(0)
    codes = np.append(np.resize([1.0, 2.0], 499), np.nan)
    frame = pd.DataFrame({"price": [Decimal(value) for value in x[:, 0]], "code": pd.Categorical(codes)})
    y = x[:, 0] + np.nan_to_num(codes)
    model = dk.Regressor(impute=True, **QUICK).fit(frame, y)
    assert model.predict(pd.DataFrame({"price": [None, None], "code": [1, 2]})) == pytest.approx([1, 2], abs=0.2)
    with pytest.raises(ValueError, match="Row 499, column 'price': 'oops' is not a number"):
        model.fit(frame.assign(price=[*map(str, x[1:, 0]), "oops"]), y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"method": "x"}, "method"), ({"hidden": 50}, "tuple of widths"), ({"radius": -1}, "radius")],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        dk.Regressor(**settings).fit(*table(0))


def test_a_missing_value_does_not_rename_the_other_categories():
    whole, gappy = (pd.DataFrame({"band": pd.cut([1, second, 5, 9], [0, 4, 10])}) for second in (2, np.nan))
    assert Encoding.of(whole).unfamiliar(gappy).ravel().tolist() == [False, True, False, False]
