"""Every script runs at a tiny size, and a second run resumes without measuring anything again."""

import json
from importlib import import_module

import pytest

from experiments.harness import Results

CLAIMS = [
    "approximation",
    "finite_rate",
    "polynomial_rate",
    "bias_variance",
    "contraction",
    "decay",
    "calibration",
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # two seeds and ten steps make poor statistics
@pytest.mark.parametrize("name", CLAIMS)
def test_a_claim_writes_results_and_a_figure_and_resumes(name, tmp_path, capsys, monkeypatch):
    main, arguments = (
        import_module(f"experiments.{name}").main,
        ["--quick", "--seed", "3", "--out", str(tmp_path)],
    )
    main(arguments)
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / f"{name}.json").read_text())
    assert saved["seed"] == 3 and saved["results"] and "jax" in saved["versions"] and saved["device"]
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.delattr(Results, "put")
    main(arguments)
    assert capsys.readouterr().out == printed
