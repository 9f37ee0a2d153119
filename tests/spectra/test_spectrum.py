import jax.numpy as jnp
import numpy as np
import pytest

import dkjax as dk
from tests import oracles


def test_batching_and_order_change_nothing_and_compile_once(random):
    a = random.standard_normal((101, 11)).astype("f")
    ways = [
        a,
        np.split(a, [32, 64, 96]),
        iter(a[:, None]),
        random.permutation(a),
        [jnp.asarray(a[:70]), jnp.asarray(a[70:])],
    ]
    with oracles.compilations() as names:
        spectra = [dk.spectrum(way) for way in ways]
    assert len(names) <= 2
    for spectrum in spectra:
        assert spectrum.rows == 101
        np.testing.assert_allclose(spectrum.eigenvalues, oracles.eigenvalues(a), rtol=1e-5)


def test_a_generator_may_reuse_its_buffer(random):
    a, buffer = random.standard_normal((6, 3000, 8)).astype("f"), np.empty((3000, 8), "f")

    def batches():
        for batch in a:
            buffer[:] = batch
            yield buffer

    np.testing.assert_allclose(dk.spectrum(batches()).eigenvalues, oracles.eigenvalues(np.vstack(a)), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_read_exactly(dtype, random):
    a = jnp.asarray(300 + 4 * random.standard_normal((300, 8)), dtype)
    expected = oracles.eigenvalues(np.asarray(a).astype(float))
    np.testing.assert_allclose(dk.spectrum(a).eigenvalues, expected, rtol=1e-4)
    np.testing.assert_allclose(dk.gram_eigenvalues(a), expected, rtol=1e-3)


def test_torch_tensors_that_require_grad():
    torch = pytest.importorskip("torch", reason="torch is not a dependency")
    a = torch.randn(8, 300, generator=torch.manual_seed(0), requires_grad=True).bfloat16().T
    expected = oracles.eigenvalues(a.detach().double().numpy())
    np.testing.assert_allclose(dk.spectrum(a).eigenvalues, expected, rtol=1e-4)
    np.testing.assert_allclose(dk.spectrum(dk.Moments.zeros(8).update(a)).eigenvalues, expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", ["strided", "jagged"])
def test_nested_tensors_are_sequences_of_different_lengths(layout, random):
    torch = pytest.importorskip("torch", reason="torch is not a dependency")
    a, used = random.standard_normal((40, 9, 8), "f"), np.arange(9) < random.integers(1, 10, (40, 1))
    parts = [torch.tensor(rows[kept]) for rows, kept in zip(a, used, strict=True)]
    nested = torch.nested.nested_tensor(parts, layout=getattr(torch, layout), requires_grad=True)
    expected = dk.spectrum(a, mask=used)
    assert dk.spectrum(nested).dof_range(0.1) == pytest.approx(expected.dof_range(0.1))
    np.testing.assert_allclose(dk.Moments.zeros(8).update(nested).finalize()[2], expected.covariance, atol=1e-5)


def test_channels_first(random):
    a, used = random.standard_normal((10, 8, 5, 6), "f"), random.random((10, 5, 6)) < 0.8
    expected = oracles.eigenvalues(a.transpose(0, 2, 3, 1)[used])
    moments = dk.Moments.zeros(8).update(jnp.asarray(a), used, axis=-3)
    for spectrum in (dk.spectrum(a, mask=used, axis=1), dk.spectrum(moments)):
        np.testing.assert_allclose(spectrum.eigenvalues, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="has no axis 4"):
        dk.spectrum(a, axis=4)


@pytest.mark.parametrize(("rows", "jump"), [(8192, 20), (8192, 256), (8192, 1638), (2000, 100), (40_000, 256)])
def test_a_mean_that_jumps_gives_the_float64_value_or_a_refusal(rows, jump, random):
    a = oracles.planted(random, rows, np.arange(1, 65) ** -3.0)
    a[jump:] += 100 * a.std(axis=0)
    spectrum, mu = dk.spectrum(a.astype("f")), oracles.eigenvalues(a.astype("f"))
    for share in (1e-4, 1e-5, 1e-6, 5e-7, 1e-7, 1e-8):
        lam = share * mu.sum()
        try:
            assert spectrum.dof(lam, "sample") == pytest.approx(np.sum(mu / (mu + lam)), rel=1e-3)
        except ValueError as refusal:
            assert share < 1e-6 and "below what float32 sums resolve" in str(refusal)


def test_padding_is_ignored_even_if_nan(random):
    a, used = random.standard_normal((40, 9, 8)), np.arange(9) < random.integers(1, 10, (40, 1))
    padded = np.where(used[..., None], a, np.nan)
    whole = dk.spectrum(jnp.asarray(padded), mask=used)
    for spectrum in (whole, dk.spectrum(np.split(padded, 4), mask=np.split(used, 4))):
        assert spectrum.rows == used.sum()
        np.testing.assert_allclose(spectrum.eigenvalues, oracles.eigenvalues(a[used]), rtol=1e-5)
        assert np.isfinite(spectrum.dof_range(0.1).high)


def test_too_few_rows_are_reported(random):
    spectrum = dk.spectrum(random.standard_normal((10, 256)))
    assert "too few rows" in repr(spectrum)
    with pytest.warns(dk.UnresolvedWarning, match="10 rows are too few"):
        assert spectrum.dof(1e-3 * spectrum.trace) == pytest.approx(10)


def test_debiasing_recovers_what_the_plug_in_misses(random):
    mu = 1 / np.arange(1, 257)
    spectrum, truth = dk.spectrum(random.standard_normal((200, 256)) * np.sqrt(mu)), np.sum(mu / (mu + 0.01))
    assert spectrum.dof(0.01) == pytest.approx(truth, rel=0.03)
    assert spectrum.dof(0.01, "sample") < 0.87 * truth


def test_the_range_is_plug_in_to_leave_one_out(random):
    a = random.standard_normal((60, 32)) / np.arange(1, 33)
    others = [np.delete(a, row, axis=0) for row in range(60)]
    loo = sum(x @ np.linalg.solve(b.T @ b + 60 * 0.02 * np.eye(32), x) for x, b in zip(a, others, strict=True))
    found = dk.spectrum(a).dof_range(0.02)
    assert (found.low, found.high) == pytest.approx((oracles.dof(a, 0.02), loo), rel=1e-4)


@pytest.mark.parametrize("kind", ["heavy tails", "sparse", "correlated"])
def test_rows_that_fool_the_correction_raise_a_doubt(kind, random):
    mu = 1 / np.arange(1, 257)
    a = random.standard_normal((256, 256))
    if kind == "heavy tails":
        a /= np.sqrt(random.chisquare(3, (256, 1)))
    elif kind == "sparse":
        a = 16 * np.eye(256)[random.integers(256, size=256)] * random.uniform(0.9, 1.1, (256, 1))
    else:
        a = 0.9**0.5 * a[:16, None] + 0.1**0.5 * a.reshape(16, 16, 256)
    found, truth = dk.spectrum(a * np.sqrt(mu)).dof_range(0.01), np.sum(mu / (mu + 0.01))
    assert found.estimate < 0.9 * truth < found.high
    assert "bias it low" in found.doubt


def test_a_sample_of_rows_stands_in_for_all(random):
    a = random.standard_normal((400, 1, 8)) + 0.1 * random.standard_normal((400, 32, 8))
    inverse = np.linalg.inv(np.vstack(a).T @ np.vstack(a) + 12_800 * 0.1 * np.eye(8))
    loo = sum(np.trace(np.linalg.inv(np.eye(32) - part @ inverse @ part.T)) - 32 for part in a)
    spectrum = dk.spectrum(np.split(a, 8))
    found = spectrum.dof_range(0.1)
    assert len(spectrum.sample.rows) == 2048
    assert found.high - found.low == pytest.approx(loo - found.low, rel=0.4)


def test_decay_finds_a_planted_power_law_and_doubts_an_exponential(random):
    ranks = np.arange(1, 33)
    decay = dk.spectrum(oracles.planted(random, 500, 3 * ranks ** (-1 / 0.4))).decay()
    assert (decay.a, decay.s, decay.r_squared, decay.worst_factor) == pytest.approx((3, 0.4, 1, 1), rel=1e-3)
    assert (decay.first, decay.last) == (2, 16)
    assert dk.spectrum(oracles.planted(random, 500, 0.5**ranks)).decay().worst_factor > 3


def test_all_zero_rows():
    spectrum = dk.spectrum(np.zeros((20, 8)))
    assert (spectrum.dead, spectrum.dof(0.0), spectrum.dof(1.0)) == (8, 0, 0)


def test_bad_input_is_named():
    a = np.ones((9000, 8), "f")
    a[5000, 3] = np.inf
    for activations, message in [
        (np.split(a, 9), "row 5000, column 3"),
        (map(jnp.asarray, np.split(a, 9)), "row 5000, column 3"),
        ([], "no rows"),
        (np.ones(8), "must have shape"),
        ([a[:2], a[:2, :3]], "from 8 units to 3"),
        (np.ones((2, 20_000)), "past the limit"),
        (1e30 * np.eye(8), "too large"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.spectrum(activations)
