"""Files saved by each release open in every later one, to the outputs that they gave then.

To add the current format's files: `python -m tests.files.test_releases`. Never rewrite an older folder.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from flax import linen as nn
from flax import nnx
from matplotlib.figure import Figure

import dkjax as dk
from dkjax.files.store import FORMAT_VERSION

SAVED = Path(__file__).parent / "saved"
X = np.sin(np.arange(80.0) ** 2).reshape(40, 2).astype("f")
FRAME = pd.DataFrame({"x": X[:, 0], "side": np.where(X[:, 1] > 0, "up", "down")})
LINEN = nn.Sequential([nn.Dense(5), nn.gelu, nn.Dense(1)])


def graph():
    return nnx.Sequential(nnx.Linear(2, 5, rngs=nnx.Rngs(0)), nnx.gelu, nnx.Linear(5, 1, rngs=nnx.Rngs(1)))


def function(params, x):
    """Its width is written in, so the saved result has masks."""
    return jax.nn.gelu(x @ params["up"]).reshape(-1, 5) @ params["down"]


def original(kind):
    return {"shrunk_nnx": graph(), "shrunk_function": function}.get(kind, LINEN)


def from_regressor(model):
    return [*model.predict(FRAME[:3], return_std=True), *model.predict_interval(FRAME[:3], 0.8)]


OUTPUTS = {
    "network": lambda network: dk.forward(network, X[:3]),
    "erm_fit": lambda fit: dk.forward(fit.network, X[:3]),
    "spectrum": lambda spectrum: spectrum.dof_range(0.1)[:3],
    "analysis": lambda analysis: analysis.layers["hidden1"].eigenvalues,
    "shrunk": lambda small: dk.forward(small.model, X[:3]),
    "shrunk_nnx": lambda small: small.model(X[:3]),
    "shrunk_linen": lambda small: small.model(X[:3]),
    "shrunk_function": lambda small: small.model(X[:3]),
    "posterior": lambda posterior: posterior.interval(X[:3]),
    "regressor_erm": from_regressor,
    "regressor_bayes": from_regressor,
}


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("*/*.safetensors")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_a_saved_file_gives_its_outputs(path):
    result = dk.load(path, like=original(path.stem))
    expected = json.loads((path.parent / "outputs.json").read_text())[path.stem]
    np.testing.assert_allclose(OUTPUTS[path.stem](result), expected, rtol=1e-3, atol=1e-4)
    assert repr(result)


def test_the_current_format_has_a_file_of_each_kind():
    assert {path.stem for path in (SAVED / f"v{FORMAT_VERSION}").glob("*.safetensors")} == set(OUTPUTS)


def test_plots_draw_the_results_own_numbers():
    kinds = ("analysis", "shrunk", "regressor_erm", "regressor_bayes")
    analysis, small, erm, bayes = (dk.load(SAVED / "v1" / f"{kind}.safetensors") for kind in kinds)
    layer = analysis.layers["hidden1"]

    def first_line(plot, result, **options):
        return plot(result, Figure().add_subplot(), **options).lines[0].get_data()

    np.testing.assert_allclose(first_line(dk.plots.spectrum, layer)[1][:2], layer.eigenvalues[:2] / layer.trace)
    assert first_line(dk.plots.dof, analysis)[1][-1] == layer.dof(layer.trace)
    assert first_line(dk.plots.bias_variance, layer, n=40, noise=0.1)[1][-1] == pytest.approx(4 * layer.trace)
    assert first_line(dk.plots.size_error, small)[0][-1] == small.original_parameters
    assert first_line(dk.plots.calibration, bayes)[1][9] == bayes.calibration_.coverage(0.5)
    points = dk.plots.predicted(erm, Figure().add_subplot()).collections[0].get_offsets()
    np.testing.assert_array_equal(points, np.hstack([erm.sizing_.observed, erm.sizing_.predicted]))


def write_current_format():
    key, y, cut = jax.random.key(0), np.abs(X).sum(axis=1), {"widths": (3,), "tune": False}
    network, settings = dk.init_network(key, (2, 5, 1)), {"hidden": (2,), "steps": 200, "random_state": 0}
    results = {
        "network": network,
        "erm_fit": dk.fit_erm(key, X, y, init=network, radii=dk.Radii(2.0, 1.0), steps=20),
        "spectrum": dk.spectrum(X),
        "analysis": dk.analyze(network, X),
        "shrunk": dk.shrink(network, X, **cut),
        "shrunk_nnx": dk.shrink(graph(), X, **cut),
        "shrunk_linen": dk.shrink(LINEN, X, variables=LINEN.init(key, X), **cut),
        "shrunk_function": dk.shrink(function, X, variables={"up": X[:5].T, "down": X[5:10, :1]}, **cut),
        "posterior": dk.sample_posterior(key, X, y, hidden=(2,), noise="varying", chains=2, draws=10),
        "regressor_erm": dk.Regressor("erm", **settings).fit(FRAME, y),
        "regressor_bayes": dk.Regressor("bayes", **settings).fit(FRAME, y),
    }
    folder = SAVED / f"v{FORMAT_VERSION}"
    for kind, result in results.items():
        dk.save(result, folder / f"{kind}.safetensors")
    outputs = {kind: np.asarray(OUTPUTS[kind](result)).tolist() for kind, result in results.items()}
    (folder / "outputs.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    write_current_format()
