import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest


def dkjax(*arguments):
    command = [sys.executable, "-c", "from dkjax.commands.main import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("fit"), np.random.default_rng(0)
    table = pd.DataFrame({"dose": random.uniform(-1, 1, 120), "site": random.choice(["north", "south"], 120)})
    table["yield"] = 100 * table.dose.abs() + 50 * (table.site == "north") + random.standard_normal(120)
    table.loc[5, "yield"] = -999
    table["<b>$\\x$"] = np.arange(120)
    table.to_csv(folder / "table.csv", index=False)
    options = ["--target", "yield", "--out", folder / "run", "--missing", "-999"]
    return folder, options, dkjax("fit", folder / "table.csv", *options, "--json")


def test_fit_reports_in_the_targets_units_and_is_quiet_when_redirected(run):
    folder, _, fit = run
    found = json.loads(fit.stdout)
    assert fit.stderr == f"Saved the model and report.html in {folder / 'run'}.\n"
    assert (found["rows_read"], found["rows_dropped"]) == (120, 1)
    assert 0.7 < found["held_out_rmse"]["small"] < 3 < 20 < found["held_out_rmse"]["linear"]
    assert all(layer["chosen_width"] < layer["trained_width"] for layer in found["layers"])


def test_the_report_opens_with_the_conclusion_and_keeps_users_text_as_text(run):
    folder, _, fit = run
    page = (folder / "run" / "report.html").read_text("utf-8")
    assert f"{json.loads(fit.stdout)['held_out_rmse']['small']:.3g}" in page.split("</p>")[0]
    assert "&lt;b&gt;$\\x$" in page and "<b>$" not in page
    assert page.count('src="data:image') == page.count("src=") == 4


def test_predict_matches_columns_by_name_and_flags_strange_rows(run):
    folder, _, _ = run
    (folder / "new.csv").write_text("SITE;Dose\nnorth;0,5\nsouth;-0,5\neast;7\nsouth;-999\n")
    result = dkjax("predict", folder / "run", folder / "new.csv", "--interval", "0.9")
    predicted = pd.read_csv(io.StringIO(result.stdout))
    assert list(predicted) == ["prediction", "lower", "upper"]
    assert predicted.prediction[:2].tolist() == pytest.approx([100, 50], abs=3)
    assert ((predicted.lower < predicted.prediction) & (predicted.prediction < predicted.upper)).all()
    assert result.stderr.splitlines() == [
        "dkjax: 'dose' lies outside the training range in row 3",
        "dkjax: 'dose' is missing, and was read as the median in row 4",
        "dkjax: 'site' is an unseen category in row 3",
    ]


def test_bad_input_gets_one_line_and_leaves_the_model_whole(run):
    folder, options, _ = run
    before = (folder / "run" / "model.safetensors").read_bytes()
    (folder / "bad.csv").write_text("dose,crop\n1,2\n")
    for arguments, message in [
        (["fit", folder / "table.csv", *options], "--overwrite"),
        (["fit", folder / "bad.csv", *options, "--overwrite"], "'yield'"),
        (["predict", folder / "nowhere", folder / "table.csv"], "No such file"),
    ]:
        result = dkjax(*arguments)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert message in result.stderr
    assert (folder / "run" / "model.safetensors").read_bytes() == before


def test_demo():
    result = dkjax("demo")
    assert (result.returncode, result.stderr) == (0, "")
    errors = [float(line.split()[2]) for line in result.stdout.splitlines() if "parameters)" in line]
    assert len(errors) == 3
    assert all(45 < error < 65 for error in errors)  # the target's standard deviation is 77


def test_a_second_run_compiles_nothing(tmp_path, random, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_EXPLAIN_CACHE_MISSES", "1")
    runs = []
    for rows in (50, 70):
        np.save(tmp_path / "a.npy", random.standard_normal((rows, 5)))
        runs.append(dkjax("spectrum", tmp_path / "a.npy"))
    assert [(run.returncode, "PERSISTENT COMPILATION CACHE MISS" in run.stderr) for run in runs] == [
        (0, True),
        (0, False),
    ]


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, random, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    np.savez(tmp_path / "a.npz", **{"λ": random.standard_normal((50, 5))})
    result = dkjax("spectrum", tmp_path / "a.npz")
    assert (result.returncode, "\\u03bb" in result.stdout) == (0, True)
