import hashlib
import json
import subprocess
import sys
from functools import cache

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import dkjax as dk
from dkjax.files.checksums import read_tensors
from dkjax.files.store import as_bytes
from tests.files.test_releases import OUTPUTS, SAVED
from tests.files.test_schemas import assert_same

KINDS = st.sampled_from([kind for kind in OUTPUTS if not kind.startswith("shrunk_")])


@pytest.fixture(scope="module")
def network():
    return dk.init_network(jax.random.key(0), (3, 7, 5, 1), activation="leaky_relu")


def test_uneven_widths_reload_in_a_new_process(network, tmp_path):
    transposed = jax.tree.map(np.asfortranarray, network)
    dk.save(transposed, tmp_path / "net")
    script = "import sys, numpy, dkjax as dk; print(*dk.forward(dk.load(sys.argv[1]), numpy.eye(3)).ravel())"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "net"], text=True)
    np.testing.assert_allclose(np.array(printed.split(), float), dk.forward(network, np.eye(3)).ravel(), rtol=1e-6)


def test_a_spectrum_keeps_its_float64_digits(tmp_path, random):
    spectrum = dk.spectrum(100 + random.standard_normal((50, 8)))
    dk.save(spectrum, tmp_path / "spectrum")
    assert dk.load(tmp_path / "spectrum").dof_range(0.1) == spectrum.dof_range(0.1)


def test_damaged_foreign_and_newer_files_are_named(network, tmp_path):
    path = tmp_path / "net"
    dk.save(network, path)
    unknown = {"format": "dkjax", "version": "1", "tree": '{"kind": "Popen", "fields": {}}'}
    for content, message in [
        (path.read_bytes()[:-9], "damaged"),
        (b"a,b\n1,2\n", "not a dkjax file"),
        (safetensors.numpy.save({"w": np.ones(2)}), "not written by dkjax"),
        (safetensors.numpy.save({"w": np.ones(2)}, {"format": "dkjax", "version": "99"}), "newer dkjax"),
        (safetensors.numpy.save({"w": np.ones(2)}, unknown), "not a dkjax file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            dk.load(path)


def test_a_block_of_zeroed_weights_is_called_damage(network, tmp_path):
    weights = np.asarray(network.layers[1].weight).tobytes()[:64]
    (tmp_path / "net").write_bytes(as_bytes(network).replace(weights, bytes(64)))
    with pytest.raises(ValueError, match="net: it is damaged"):
        dk.load(tmp_path / "net")


def test_the_checksum_is_the_one_that_the_manual_describes(tmp_path):
    dk.save(dk.Radii(np.array([2.0, 3.0]), np.array([1.0, 1.0])), tmp_path / "radii")
    _, entries = read_tensors(tmp_path / "radii", "dkjax")
    stored, layout = entries.pop("sha256"), {"/weight": ["float64", [2]], "/bias": ["float64", [2]]}
    content = json.dumps([entries, layout], sort_keys=True).encode() + np.array([1.0, 1, 2, 3]).tobytes()
    assert stored == hashlib.sha256(content).hexdigest()


def test_what_cannot_be_saved_is_named_and_leaves_no_file(network, tmp_path):
    with pytest.raises(TypeError, match="cannot save a list"):
        dk.save([network], tmp_path / "net")
    with pytest.raises(TypeError, match="the set at /hidden"):
        dk.save(dk.load(SAVED / "v1" / "regressor_erm.safetensors").set_params(hidden={3}), tmp_path / "net")
    assert not list(tmp_path.iterdir())


def test_a_regressor_that_is_not_fitted_keeps_its_settings_in_both_formats(tmp_path):
    regressor = dk.Regressor("bayes", steps=7)
    dk.save(regressor, tmp_path / "new")
    fields = regressor.get_params() | {"start": {"tuple": [72, 72, 72]}}
    entries = {"format": "dkjax", "version": "1", "tree": json.dumps({"kind": "Regressor", "fields": fields})}
    safetensors.numpy.save_file({}, tmp_path / "old", entries)
    assert vars(dk.load(tmp_path / "old")) == vars(dk.load(tmp_path / "new")) == vars(regressor)


def test_a_regressor_with_part_of_a_fit_is_called_damaged(tmp_path):
    regressor = dk.load(SAVED / "v1" / "regressor_erm.safetensors")
    del regressor.encoding_
    dk.save(regressor, tmp_path / "model")
    with pytest.raises(ValueError, match=r"damaged.*no encoding"):
        dk.load(tmp_path / "model")


def test_settings_that_a_file_has_no_node_for_are_saved_as_their_nearest(tmp_path):
    regressor = dk.load(SAVED / "v1" / "regressor_erm.safetensors")
    dk.save(regressor.set_params(hidden=range(3, 5), random_state=np.random.RandomState(0)), tmp_path / "model")
    loaded = dk.load(tmp_path / "model")
    assert (loaded.hidden, loaded.random_state) == ((3, 4), None)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_weights_keep_their_precision(dtype, network, tmp_path):
    saved = jax.tree.map(lambda weight: np.asarray(weight).astype(dtype), network)
    dk.save(saved, tmp_path / "net")
    assert_same(dk.load(tmp_path / "net"), saved)


@cache
def result(kind):
    return dk.load(SAVED / "v1" / f"{kind}.safetensors")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


def loaded_or_none(path):
    """None stands for a clear error."""
    try:
        return dk.load(path)
    except ValueError as error:
        assert str(error).startswith(f"cannot load {path}: it")
        assert "damaged" in str(error) or "newer dkjax" in str(error)
        return None


@settings(max_examples=500)
@given(kind=KINDS, data=st.data(), patch=st.binary(max_size=8) | st.from_regex(rb"\A[0-9a-zA-Z]\Z"))
def test_a_file_with_changed_bytes_is_refused_or_gives_the_same_result(kind, data, patch, scratch):
    content = as_bytes(result(kind))
    start = data.draw(st.randoms(use_true_random=True)).randrange(len(content))
    removed = data.draw(st.sampled_from([len(patch), len(patch), 0, len(content)]))
    scratch.write_bytes(content[:start] + patch + content[start + removed :])
    if (loaded := loaded_or_none(scratch)) is not None:
        assert_same(loaded, result(kind))


def places(node):
    """Each (container, key) in a JSON tree."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@settings(max_examples=500)
@given(kind=KINDS, random=st.randoms(use_true_random=True))
def test_a_format_1_file_with_a_changed_tree_is_refused_clearly_or_loads(kind, random, scratch):
    """Without a checksum a changed value cannot be noticed, but it must not end in a traceback."""
    tensors, metadata = read_tensors(SAVED / "v1" / f"{kind}.safetensors", "dkjax")
    tree = json.loads(metadata["tree"])
    (container, key), (other, other_key) = random.choices(list(places(tree)), k=2)
    if random.random() < 0.2:
        del container[key]
    else:
        container[key] = random.choice([None, -1, 0, 1e99, "", [], {}, json.loads(json.dumps(other[other_key]))])
    scratch.write_bytes(safetensors.numpy.save(tensors, metadata | {"tree": json.dumps(tree)}))
    assert type(loaded_or_none(scratch)) in (type(None), type(result(kind)))


def test_loading_a_regressor_imports_no_sampler_and_no_flax(tmp_path):
    dk.save(result("regressor_bayes"), tmp_path / "model")
    script = "import sys, dkjax.commands.predict, dkjax as dk; dk.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"], text=True).split()
    assert "dkjax.posterior.posterior" in modules and not {"flax", "numpyro", "blackjax"} & set(modules)
