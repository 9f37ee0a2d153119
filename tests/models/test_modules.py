"""Modules of Flax and Equinox come back as modules that state their widths, train and reload."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import dkjax as dk
from dkjax.models.model import read_model
from tests.models.zoo import IMAGES, TOKENS, relative_error

QUICK = {"validation": TOKENS[:32], "tune": False, "effort": 1e-9}
KEY = jax.random.key(0)


def check_error(small, run, original):
    assert small.error == pytest.approx(relative_error(run(small.model), run(original)), rel=2e-3)


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(4, 8, 16, decode=False, rngs=rngs)
        self.up = nnx.LinearGeneral(8, (2, 6), rngs=rngs)
        self.down = nnx.Einsum("btf,fd->btd", (6, 8), (8,), rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(x)
        hidden = self.up(x)
        return x + self.down(hidden[..., 0, :] * nnx.gelu(hidden[..., 1, :]))


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.split_rngs(splits=2)(nnx.vmap(Layer))(rngs)

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


def test_scanned_nnx_layers_run_on_their_own_code():
    model = Stack(nnx.Rngs(0))
    small = dk.shrink(model, TOKENS, widths=(3, 4), **QUICK)
    layers = small.model.layers
    assert type(small.model) is Stack and small.standalone
    assert small.kinds == {"layers.attention.out": "head", "layers.down": "unit"}
    assert (layers.attention.num_heads, layers.up.out_features, layers.down.kernel_shape) == (3, (2, 4), (4, 8))
    check_error(small, nnx.jit(lambda model: model(TOKENS[:32])), model)


class WithAuxiliaryHead(nnx.Module):
    def __init__(self, rngs):
        self.up, self.norm = nnx.Linear(8, 12, rngs=rngs), nnx.BatchNorm(12, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)
        self.down, self.auxiliary = (nnx.Linear(12, 2, rngs=rngs) for _ in range(2))

    def __call__(self, x, train=False, rngs=None):
        hidden = nnx.relu(self.norm(self.up(x)))
        if not train:
            return self.down(hidden)
        return self.down(self.dropout(hidden, rngs=rngs) if rngs else hidden) + self.auxiliary(hidden)


def test_a_head_that_only_training_calls_still_trains_and_reloads(tmp_path):
    model = WithAuxiliaryHead(nnx.Rngs(0))
    small = dk.shrink(model, TOKENS, widths=(5,), **QUICK)
    assert isinstance(small.model, WithAuxiliaryHead) and not small.standalone
    dk.save(small, tmp_path / "small")
    narrow, rngs = dk.load(tmp_path / "small", like=model).model, nnx.Rngs(1)
    optimizer = nnx.Optimizer(narrow, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, rngs):
        loss, gradient = nnx.value_and_grad(lambda m, r: jnp.mean(m(TOKENS, True, rngs=r) ** 2))(model, rngs)
        optimizer.update(model, gradient)
        return loss

    losses = [step(narrow, optimizer, rngs) for _ in range(20)]
    assert losses[-1] < 0.3 * losses[0] and rngs.default.count[...] == 20
    assert narrow.norm.mean.shape == (5,) and np.all(narrow.norm.mean[...] != 0)
    moved = np.any(narrow.auxiliary.kernel[...] != model.auxiliary.kernel[...], axis=1)
    assert np.flatnonzero(moved).tolist() == small.kept["down"].tolist()


def test_transposed_and_depthwise_convolutions_state_their_widths():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.ConvTranspose(2, 8, (2, 2), (2, 2), rngs=rngs),
        nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs),
        nnx.relu,
        nnx.ConvTranspose(8, 3, (2, 2), (2, 2), transpose_kernel=True, rngs=rngs),
    )
    small = dk.shrink(model, IMAGES, keep=0.5, **QUICK | {"validation": IMAGES[:32]})
    first, depthwise, _, last = small.model.layers
    assert (first.out_features, depthwise.feature_group_count, last.in_features, last.out_features) == (4, 4, 4, 3)
    check_error(small, nnx.jit(lambda model: model(IMAGES[:32])), model)


def test_channels_between_transposed_convolutions_shrink_in_linen():
    module = nn.Sequential([nn.ConvTranspose(8, (2, 2), (2, 2)), nn.relu, nn.ConvTranspose(2, (2, 2), (2, 2))])
    variables = jax.jit(module.init)(KEY, IMAGES)
    small = dk.shrink(module, IMAGES, variables=variables, keep=0.5, **QUICK | {"validation": IMAGES[:32]})
    both = jax.jit(small.model)(IMAGES[:32]), jax.jit(module.apply)(variables, IMAGES[:32])
    assert small.widths == {"layers_2": 4} and small.error == pytest.approx(relative_error(*both), rel=2e-3)


def test_channels_pass_through_a_pixel_shuffle_a_resize_and_a_gate():
    class Upsampler(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(12, (1, 1), name="first")(x)
            x = x.reshape(-1, 4, 4, 2, 2, 3).transpose(0, 1, 3, 2, 4, 5).reshape(-1, 8, 8, 3)
            x = jax.image.resize(nn.Conv(6, (1, 1), name="shuffled")(x), (len(x), 16, 16, 6), "linear")
            x = nn.Conv(8, (1, 1), name="resized")(x)
            return nn.Conv(2, (1, 1))(x * nn.sigmoid(nn.Dense(8, name="gate")(x.mean((1, 2))))[:, None, None])

    model = read_model(Upsampler(), IMAGES, jax.jit(Upsampler().init)(KEY, IMAGES))
    assert model.widths == {"shuffled": 3, "resized": 6, "gate": 8}
    assert model.left_whole == {"first": "it reads the model's input"}


class LinenLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x + nn.MultiHeadDotProductAttention(4, qkv_features=16, name="attention")(x)
        partitioned = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        hidden = nn.WeightNorm(nn.Dense(6, name="a/b"))(x) * nn.DenseGeneral(6, kernel_init=partitioned)(x)
        self.sow("intermediates", "hidden", hidden)
        return x + nn.Dense(8, dtype=jnp.bfloat16, name="down")(hidden), None


class LinenStack(nn.Module):
    @nn.compact
    def __call__(self, x):
        options = {"split_rngs": {"params": True}, "metadata_params": {nn.PARTITION_NAME: None}, "length": 2}
        x, _ = nn.scan(LinenLayer, variable_axes={"params": 0, "intermediates": 0}, **options)(name="layers")(
            x, None
        )
        return nn.SpectralNorm(nn.Dense(2, name="last"))(nn.relu(nn.Dense(4)(x)), update_stats=False)


def test_scanned_linen_keeps_its_partition_names_and_what_it_sows(tmp_path):
    variables = jax.jit(LinenStack().init)(KEY, TOKENS)
    small = dk.shrink(LinenStack(), TOKENS, variables=variables, widths=(2, 4), **QUICK)
    assert "weight or spectral normalisation" in small.left_whole["last"]
    dk.save(small, tmp_path / "small")
    again = dk.load(tmp_path / "small", like=LinenStack())
    assert nn.get_partition_spec(again.variables) == nn.get_partition_spec(variables)
    output, sown = jax.jit(lambda variables: again.apply(variables, TOKENS[:32], mutable="intermediates"))(
        again.variables
    )
    assert sown["intermediates"]["layers"]["hidden"][0].shape == (2, 32, 5, 4)
    expected = jax.jit(LinenStack().apply)(variables, TOKENS[:32])
    assert small.error == pytest.approx(relative_error(output, expected), rel=0.01)


class Encoder(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    scaled: bool

    def __call__(self, x):
        x = self.dropout(x + self.attention(x, x, x))
        return jax.vmap(self.mlp)(x) / (self.mlp.layers[0].weight.shape[0] if self.scaled else 1)


@pytest.mark.parametrize("scaled", [False, True])
def test_equinox_runs_on_its_own_code_unless_that_uses_a_width(scaled, tmp_path):
    mlp = eqx.nn.MLP(8, 2, 12, 1, key=KEY)
    model = Encoder(eqx.nn.MultiheadAttention(4, 8, key=KEY), mlp, eqx.nn.Dropout(0.5), scaled)
    small = dk.shrink(model, TOKENS, widths={"attention.output_proj": 3, "mlp.layers.1": 7}, **QUICK)
    assert isinstance(small.model, Encoder) and small.standalone != scaled and not small.model.dropout.inference
    assert scaled or (small.model.attention.num_heads, small.model.mlp.layers[1].in_features) == (3, 7)
    dk.save(small, tmp_path / "small")
    run = eqx.filter_jit(lambda model: jax.vmap(eqx.nn.inference_mode(model))(TOKENS[:32]))
    check_error(dk.load(tmp_path / "small", like=model), run, model)
    gradient = eqx.filter_grad(lambda model: run(model).sum())(small.model)
    assert gradient.mlp.layers[0].weight.shape == (7, 8) and np.any(gradient.mlp.layers[0].weight)
