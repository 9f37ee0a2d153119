import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import dkjax as dk
from tests import oracles

random = np.random.default_rng(0)
TOKENS, IMAGES = random.standard_normal((64, 5, 6), "f"), random.standard_normal((128, 6, 6, 2), "f")


class Parts(nnx.Module):
    """Layers from which each test wires a model of its own."""

    def __init__(self, wiring, **options):
        rngs = nnx.Rngs(0)
        self.wiring = wiring
        self.up, self.gate = (nnx.Linear(6, 12, rngs=rngs, **options) for _ in range(2))
        self.fused, self.down = nnx.Linear(6, 24, rngs=rngs), nnx.Linear(12, 6, rngs=rngs, **options)
        self.norm, self.square = nnx.LayerNorm(12, rngs=rngs), nnx.Linear(12, 12, rngs=rngs)
        self.batch_norm, self.dropout = nnx.BatchNorm(12, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs)

    def __call__(self, x):
        return self.wiring(self, x)


def fused(m, x):
    value, gate = jnp.split(m.fused(x), 2, axis=-1)
    return m.down(value * nnx.silu(gate))


def chain(m, x):
    return m.down(m.dropout(nnx.gelu(m.batch_norm(m.up(x)))))


SHRINKABLE = {
    "chain": chain,
    "residual block": lambda m, x: x + m.down(nnx.relu(m.up(x))),
    "gated": lambda m, x: m.down(m.up(x) * nnx.silu(m.gate(x))),
    "gated in one matrix": fused,
    "under jit and remat": lambda m, x: nnx.jit(nnx.remat(lambda m, x: m.down(nnx.softplus(m.up(x)))))(m, x),
    "read by dead code": lambda m, x: ((h := nnx.soft_sign(m.up(x))).sum(), m.down(h))[1],
    "rows flattened": lambda m, x: m.down(nnx.tanh(m.up(x.reshape(-1, 6)))).reshape(x.shape),
}
REFUSED = {
    "LayerNorm": lambda m, x: m.down(m.norm(m.up(x))),
    "softmax": lambda m, x: m.down(nnx.softmax(m.up(x))),
    "tied": lambda m, x: m.down(nnx.relu(x @ m.down.kernel[...].T)),
    "does not reach the output": lambda m, x: (m.fused(x), m.down(nnx.relu(m.up(x))))[0],
}


def relative_error(output, reference):
    output, reference = (np.asarray(a, float).reshape(-1, a.shape[-1]) for a in (output, reference))
    return np.sqrt(np.sum((output - reference) ** 2) / np.sum((reference - reference.mean(axis=0)) ** 2))


@nnx.jit
def outputs(model, x):
    return model(x)


def inference(model):
    copy = nnx.clone(model)
    copy.eval()
    return copy


@pytest.mark.parametrize("name", SHRINKABLE)
def test_what_can_shrink_does_with_the_error_that_it_reports(name):
    model = Parts(SHRINKABLE[name])
    small = dk.shrink(model, TOKENS[:48], validation=TOKENS[48:], keep=0.75, tune=False)
    assert (type(small.model), small.widths, small.model.down.in_features) == (Parts, {"down": 9}, 9)
    assert small.parameters == sum(leaf.size for leaf in jax.tree.leaves(nnx.state(small.model, nnx.Param)))
    both = (outputs(inference(m), TOKENS[48:]) for m in (small.model, model))
    assert small.error == pytest.approx(relative_error(*both), rel=1e-3)
    assert small.error < 0.4
    if name == "gated in one matrix":
        kept = np.append(small.kept["down"], 12 + small.kept["down"])
        np.testing.assert_array_equal(small.model.fused.kernel[...], np.asarray(model.fused.kernel[...])[:, kept])


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_is_refused_with_the_reason(reason):
    with pytest.raises(ValueError, match=f"down: [^;]*{reason}"):
        dk.shrink(Parts(REFUSED[reason]), TOKENS, keep=0.5)


def test_analysis_is_in_inference_mode_masked_and_leaves_the_model_alone():
    model, used = Parts(chain), np.arange(5) < random.integers(1, 6, (64, 1))
    before = str(nnx.state(model))
    batches = [
        {"x": np.where(used[part, :, None], TOKENS[part], np.nan), "used": used[part]}
        for part in np.split(np.arange(64), [50])
    ]
    analysis = dk.analyze(model, batches, call=lambda f, batch: f(batch["x"]), mask=lambda batch: batch["used"])
    assert (str(nnx.state(model)), model.dropout.deterministic) == (before, False)
    assert list(analysis.layers) == ["up", "down"]
    assert "not captured" in analysis.left_whole["gate"]
    copy = inference(model)
    expected = nnx.gelu(copy.batch_norm(copy.up(TOKENS[used])))
    np.testing.assert_allclose(analysis.layers["down"].eigenvalues, oracles.eigenvalues(expected), rtol=1e-3)
    assert list(dk.analyze(model, (TOKENS,), layers="d*").layers) == ["down"]


def test_attention_is_analysed_and_a_layer_shared_by_a_scans_steps_is_listed():
    def wiring(m, x):
        return jax.lax.scan(lambda h, _: (m.square(h), None), m.up(m.attention(x)), length=2)[0]

    analysis = dk.analyze(Parts(wiring), TOKENS)
    assert analysis.layers["attention.out"].width == 6
    assert "scan" in analysis.left_whole["square"]


def test_flags_passed_at_call_time_do_not_turn_training_on():
    def wiring(m, x):
        return m.down(m.dropout(nnx.gelu(m.batch_norm(m.up(x), use_running_average=False)), deterministic=False))

    forced, plain = (dk.analyze(Parts(way), TOKENS).layers["down"].eigenvalues for way in (wiring, chain))
    np.testing.assert_allclose(forced, plain, rtol=1e-5)
    with pytest.raises(ValueError, match="draws random numbers"):
        dk.analyze(Parts(lambda m, x: m.up(x + jax.random.normal(jax.random.key(0), x.shape))), TOKENS)


def test_padding_has_no_say_in_the_error_whatever_the_shapes():
    model, used = Parts(SHRINKABLE["gated"]), np.arange(5) < 3
    padded = np.where(used[:, None], TOKENS, 30)
    options = {
        "validation": [[padded[48:]]],
        "mask": lambda batch: batch[0][:, None, None, :, 0] != 30,
        "tune": False,
    }
    small = dk.shrink(model, [[padded]], keep=0.5, call=lambda f, batch: f(*batch)[..., 0], **options)
    both = (outputs(m, TOKENS[48:, :3])[..., :1] for m in (small.model, model))
    assert small.error == pytest.approx(relative_error(*both), rel=1e-3)
    with pytest.raises(ValueError, match="its mask"):
        dk.analyze(model, TOKENS, mask=np.ones((64, 4)))


def test_a_later_block_makes_up_for_an_earlier_one_in_the_residual_stream():
    """The second block sees the first one's units again, so it can supply all that the first one drops."""

    def wiring(m, x):
        stream = x + m.down(nnx.relu(m.up(x)))
        return stream + m.second(nnx.relu(m.gate(x)))

    model = Parts(wiring)
    model.gate, model.second = nnx.clone(model.up), nnx.Linear(12, 6, rngs=nnx.Rngs(1))
    assert dk.shrink(model, TOKENS, widths={"down": 2}, tune=False).error < 1e-3


def test_kl_refuses_probabilities():
    with pytest.raises(ValueError, match="needs logits"):
        dk.shrink(Parts(lambda m, x: nnx.softmax(chain(m, x))), TOKENS, keep=0.5, loss="kl")


def test_sown_values_scalars_and_dotted_names():
    class Sows(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "size", x.sum())
            x = nn.MultiHeadDotProductAttention(2, dropout_rate=0.5, deterministic=False)(x)
            return nn.Dense(2, name="mlp.0")(x)

    variables = jax.jit(Sows().init)(jax.random.key(0), TOKENS)
    assert dk.analyze(Sows(), TOKENS, variables=variables).layers["mlp/0"].rows == 320
    model = Parts(lambda m, x: m.gain * m.up(x))
    model.gain, model.sown = nnx.Param(1.0), nnx.Intermediate((jnp.ones(1), jnp.ones(1)))
    assert list(dk.analyze(model, TOKENS).layers) == ["up"]


def test_a_model_without_layers_is_an_error():
    with pytest.raises(ValueError, match="no dense or convolutional layer"):
        dk.analyze(Parts(lambda m, x: 2 * x), TOKENS)


def test_bfloat16_survives_tuning_and_the_result_trains():
    model = Parts(SHRINKABLE["gated"], dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, use_bias=False)
    small = dk.shrink(model, TOKENS, keep=0.7, multiple_of=4, tune=50).model
    assert (small.up.kernel.shape, small.up.kernel.dtype, small.down.kernel.dtype) == (
        (6, 8),
        *2 * [jnp.bfloat16],
    )

    @nnx.jit
    def step(model, optimizer):
        loss, gradient = nnx.value_and_grad(lambda model: jnp.mean(model(TOKENS) ** 2))(model)
        optimizer.update(model, gradient)
        return loss

    optimizer = nnx.Optimizer(small, optax.adam(0.02), wrt=nnx.Param)
    losses = [step(small, optimizer) for _ in range(20)]
    assert losses[-1] < 0.5 * losses[0]


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Conv(8, (3, 3), use_bias=False)(x)))
        x = nn.relu(nn.Conv(8, (2, 3))(nn.max_pool(x, (2, 2), (2, 2))))
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(x.reshape(len(x), -1)))


@pytest.fixture(scope="module")
def convolutions():
    """Channels 4 to 7 of each convolution repeat channels 0 to 3."""
    variables = jax.tree.map(
        np.array, jax.jit(lambda key: Convolutions().init(key, IMAGES, False))(jax.random.key(0))
    )
    for name in ("Conv_0", "Conv_1"):
        kernel = variables["params"][name]["kernel"]
        kernel[..., 4:] = 2 * kernel[..., :4]
    images = random.standard_normal((1024, 6, 6, 2), "f")
    return variables, dk.shrink(Convolutions(), images, variables=variables, widths=(4, 4), tune=20)


def test_repeated_channels_go_at_no_error_in_linen(convolutions):
    variables, small = convolutions
    assert small.widths == {"Conv_1": 4, "Dense_0": 4}
    assert small.variables["batch_stats"]["BatchNorm_0"]["mean"].shape == (4,)
    output = jax.jit(lambda variables: small.apply(variables, IMAGES, train=False))(small.variables)
    assert relative_error(output, Convolutions().apply(variables, IMAGES, train=False)) < 5e-3


def test_a_shrunk_linen_model_trains(convolutions):
    _, small = convolutions

    def loss(params):
        options = {"mutable": ["batch_stats"], "rngs": {"dropout": jax.random.key(0)}}
        return jnp.mean(small.apply(small.variables | {"params": params}, IMAGES, **options)[0] ** 2)

    assert all(np.any(leaf) for leaf in jax.tree.leaves(jax.jit(jax.grad(loss))(small.variables["params"])))


def test_shrunk_models_reload_in_a_new_process(convolutions, tmp_path):
    linen, graph = convolutions[1], dk.shrink(Parts(chain), TOKENS, widths=(7,), tune=False)
    dk.save(linen, tmp_path / "linen")
    dk.save(graph, tmp_path / "nnx")
    with pytest.raises(ValueError, match="like="):
        dk.load(tmp_path / "nnx")
    script = f"""
from tests.models.test_flax import *
linen = dk.load(r"{tmp_path}/linen", like=Convolutions())
graph = dk.load(r"{tmp_path}/nnx", like=nnx.eval_shape(lambda: Parts(chain)))
assert graph.model.batch_norm.num_features == graph.model.up.out_features == 7
np.savez(r"{tmp_path}/outputs", linen.model(IMAGES, False), outputs(inference(graph.model), TOKENS))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    with np.load(tmp_path / "outputs.npz") as found:
        np.testing.assert_allclose(found["arr_0"], linen.model(IMAGES, False), atol=1e-6)
        np.testing.assert_allclose(found["arr_1"], outputs(inference(graph.model), TOKENS), atol=1e-6)


@pytest.mark.parametrize("bias", [True, False])
def test_one_layer_from_its_moments(bias):
    a, weight = (
        np.maximum(TOKENS.reshape(-1, 6) @ random.standard_normal((6, 20)), 0),
        random.standard_normal((20, 4)),
    )
    layer = dk.shrink_layer(dk.Moments.zeros(20).update(a), weight, keep=0.5, bias=bias)
    design = np.column_stack([a[:, layer.kept], np.full(len(a), bias)])
    best = design @ np.linalg.lstsq(design, a @ weight)[0]
    np.testing.assert_allclose(a[:, layer.kept] @ layer.weight + layer.bias_shift, best, atol=2e-3)
    assert layer.layer_error == pytest.approx(relative_error(best, a @ weight), rel=1e-3)


def test_a_short_text_is_filled_out_so_that_unseen_words_do_no_harm():
    rngs, words = nnx.Rngs(0), np.random.default_rng(0)
    layers = nnx.Embed(2000, 16, rngs=rngs), nnx.Linear(16, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 8, rngs=rngs)
    text, other = words.integers(2000, size=(16, 3)), words.integers(2000, size=(200, 3))

    filled_out, plain = (
        dk.shrink(
            nnx.Sequential(*layers), text, widths={"layers.3": 32}, tune=False, validation=other, augment=augment
        )
        for augment in (True, False)
    )
    assert (filled_out.augmentation, filled_out.synthetic_rows, plain.augmentation) == ("renamed tokens", 7, None)
    assert filled_out.error < 0.8 * plain.error
