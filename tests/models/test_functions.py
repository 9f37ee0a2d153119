"""Plain functions: what can shrink in a jaxpr, and that the result is never a wrong model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import dkjax as dk
from dkjax.models.model import read_model
from dkjax.models.narrowing import run_narrowed
from dkjax.models.removal import masks, narrowed, silenced
from tests import oracles
from tests.models import zoo
from tests.models.zoo import BLOCKS, IMAGES, TOKENS, relative_error

QUICK = {"tune": False, "effort": 1e-9}


def halved(apply, params, x, **options):
    widths = {name: width // 2 for name, width in read_model(apply, x, params).widths.items()}
    return dk.shrink(apply, x[32:], variables=params, widths=widths, **QUICK | options)


def size(params):
    return sum(array.size for array in jax.tree.leaves(params))


@pytest.mark.parametrize("name", [name for name, block in BLOCKS.items() if block.widths])
def test_removing_units_equals_silencing_them(name, random):
    apply, params = zoo.transformer([name])
    model = read_model(apply, TOKENS, jax.tree.map(lambda a: random.standard_normal(a.shape, "f") / 2, params))
    assert tuple(model.widths.values()) == BLOCKS[name].widths
    assert {group.kind for group in model.groups} == {"head" if "out" in params[0] else "unit"}
    kept = {group.name: np.array([1, 2]) for group in model.groups}
    own = masks(model.params, model.stacks, kept)
    removed = jax.jit(lambda params: run_narrowed(lambda wide: model.adapted.apply(wide, TOKENS[:4]), params, own))
    expected = jax.jit(model.adapted.apply)(silenced(model.params, model.stacks, kept), TOKENS[:4])
    np.testing.assert_allclose(removed(narrowed(model.params, model.stacks, kept)), expected, atol=1e-4)


def duplicates_go_or_the_layer_is_refused(names, seed, depth):
    apply, params = zoo.transformer(["dense", *names], seed, depth)
    small = halved(apply, params, TOKENS)
    assert relative_error(jax.jit(small.model)(TOKENS[:32]), jax.jit(apply)(params, TOKENS[:32])) < 3e-3
    assert small.error < 3e-3 and small.parameters == size(small.variables) < size(params)
    expected = sorted(width for name in ["dense", *names] for width in BLOCKS[name].widths)
    assert sorted(small.original_widths.values()) == expected


MODELS = (
    st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=3),
    st.integers(0, 99),
    st.sampled_from([None, 2]),
)


@settings(max_examples=5, phases=[Phase.generate])
@given(*MODELS)
def test_in_random_models_duplicates_go_at_no_error(names, seed, depth):
    duplicates_go_or_the_layer_is_refused(names, seed, depth)


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate])
@given(*MODELS)
def test_in_many_random_models_duplicates_go_at_no_error(names, seed, depth):
    duplicates_go_or_the_layer_is_refused(names, seed, depth)


def test_residual_depthwise_and_gated_channels_go_at_no_error():
    apply, params = zoo.resnet()
    small = halved(apply, params, IMAGES)
    assert small.widths == {"expand": 3, "project": 4, "excite": 2}
    assert small.kinds == {"expand": "channel", "project": "channel", "excite": "unit"}
    assert small.left_whole == {"stem": "it reads the model's input"}
    assert relative_error(jax.jit(small.model)(IMAGES[:32]), jax.jit(apply)(params, IMAGES[:32])) < 3e-3
    # For each of 16 pixels: the stem, expand, depthwise, project and head; and the gate's two layers once.
    assert small.flops == 16 * (18 * 3 + 3 * 4 + 9 * 4 + 4 * 3 + 3 * 12) + 2 * 3 * 2
    assert small.left_whole_shares["stem"] == pytest.approx((108 / size(params), 16 * 108 / small.original_flops))


@pytest.fixture(scope="module")
def scanned():
    """A bfloat16 transformer under scan, whose steps have different dead units."""
    apply, params = zoo.transformer(["fused, rotary", "dense"], depth=3)
    params = jax.tree.map(lambda array: array + 0.1 * zoo.Draw(1)(*array.shape), params)
    for step in range(3):
        params[1]["down"][step, 2 * step : 2 * step + 2] = 0
    small = dk.shrink(apply, TOKENS[32:], variables=params, validation=TOKENS[:32], widths=(3, 4), tune=200)
    return apply, params, small


def test_each_step_of_a_scan_has_its_own_spectrum_and_units(scanned):
    apply, params, small = scanned
    assert small.kept["1.down"].tolist() == [[2, 3, 4, 5], [0, 1, 4, 5], [0, 1, 2, 3]]
    assert small.variables[0]["qkv"].shape == (3, 8, 36) and not small.standalone
    both = jax.jit(small.model)(TOKENS[:32]), jax.jit(apply)(params, TOKENS[:32])
    assert small.error == pytest.approx(relative_error(*both), rel=1e-3)
    assert small.error < small.untuned_error
    layers = dk.analyze(apply, TOKENS, variables=params, layers="1.up").layers
    first = jax.tree.map(lambda array: array[:1], params)
    stream = jax.jit(apply)(first, TOKENS)
    stream += jax.jit(zoo.fused_rotary)(jax.tree.map(lambda array: array[1], params[0]), zoo.norm(stream))
    assert list(layers) == ["1.up[0]", "1.up[1]", "1.up[2]"]
    expected = oracles.eigenvalues(zoo.norm(stream).reshape(-1, 8))
    np.testing.assert_allclose(layers["1.up[1]"].eigenvalues, expected, atol=1e-4)


def test_the_result_keeps_its_scan_has_true_gradients_and_reloads(scanned, tmp_path):
    apply, _, small = scanned

    def loss(variables):
        return jnp.mean(small.apply(variables, TOKENS[:8]) ** 2)

    assert str(jax.make_jaxpr(loss)(small.variables)).count("scan[") == 1
    loss, step = jax.jit(jax.value_and_grad(loss)), jax.tree.map(lambda a: 1e-3 * np.sign(a), small.variables)
    ahead, behind = (loss(jax.tree.map(op, small.variables, step))[0] for op in (jnp.add, jnp.subtract))
    slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, loss(small.variables)[1], step)))
    assert float(slope) == pytest.approx(float(ahead - behind) / 2, rel=0.01)
    dk.save(small, tmp_path / "small")
    again = dk.load(tmp_path / "small", like=apply)
    np.testing.assert_array_equal(jax.jit(again.model)(TOKENS[:32]), jax.jit(small.model)(TOKENS[:32]))
    assert repr(again) == repr(small)


def test_a_shrunk_model_shrinks_again_and_reloads(scanned, tmp_path):
    apply, _, small = scanned
    smaller = dk.shrink(small.model, TOKENS, widths=(2, 3), **QUICK)
    dk.save(smaller, tmp_path / "smaller")
    again = dk.load(tmp_path / "smaller", like=apply)
    error = relative_error(jax.jit(again.model)(TOKENS), jax.jit(small.model)(TOKENS))
    assert smaller.error == pytest.approx(error, rel=0.25)


def test_units_that_a_scan_carries_from_step_to_step_keep_one_width():
    draw = zoo.Draw(0)
    params = {"first": draw(8, zoo.twice(6)), "middle": draw(2, 6, zoo.twice(6)), "last": draw(6, 2)}

    def apply(p, x):
        half = jax.tree.map(lambda array: array.astype(jnp.bfloat16), p)
        hidden = jax.nn.relu(x.astype(jnp.bfloat16) @ half["first"])
        return jax.lax.scan(lambda h, w: (jax.nn.relu(h @ w), None), hidden, half["middle"])[0] @ half["last"]

    small = halved(apply, params, TOKENS)
    assert small.standalone and small.kept["middle"].shape == (3, 3)
    assert {array.dtype for array in small.variables.values()} == {np.dtype("f")}
    assert relative_error(apply(small.variables, TOKENS[:32]), apply(params, TOKENS[:32])) < 0.02


@pytest.mark.parametrize("way", ["indexed in a loop", "scanned along the second axis"])
def test_layers_stacked_in_other_ways_keep_their_own_units(way):
    draw = zoo.Draw(0)
    params = {"up": draw(8, 2, 6), "down": draw(6, 2, 8)}
    params["down"][:2, 0] = params["down"][4:, 1] = 0

    def layer(x, p):
        return x + jnp.tanh(x @ p["up"]) @ p["down"], None

    def apply(p, x):
        if way == "scanned along the second axis":
            return jax.lax.scan(layer, x, jax.tree.map(lambda array: array.swapaxes(0, 1), p))[0]
        for step in range(2):
            x, _ = layer(x, {name: array[:, step] for name, array in p.items()})
        return x

    small = dk.shrink(apply, TOKENS, variables=params, widths=(4,), **QUICK)
    assert small.kept["down"].tolist() == [[2, 3, 4, 5], [0, 1, 2, 3]]
    assert small.parameters == size(small.variables) == 2 * 8 * 2 * 4
    assert relative_error(jax.jit(small.model)(TOKENS), jax.jit(apply)(params, TOKENS)) < 3e-3


def test_a_weight_that_is_scaled_by_a_constant_is_refitted():
    def apply(p, x):
        return jnp.tanh(x @ p["up"]) @ (3 * p["down"] / jnp.sqrt(len(p["down"])))

    params = {"up": zoo.Draw(0)(8, zoo.twice(6)), "down": zoo.Draw(1)(6, 2)}
    small = halved(apply, params, TOKENS)
    assert relative_error(jax.jit(small.model)(TOKENS), jax.jit(apply)(params, TOKENS)) < 3e-3


def test_float16_whose_gradients_would_overflow():
    draw = zoo.Draw(0)
    params = {"a": draw(8, zoo.twice(6)), "b": 1e-3 * draw(6, zoo.twice(6)), "c": 1e3 * draw(6, 6), "d": draw(6, 2)}
    params = jax.tree.map(np.float16, params)

    def apply(p, x):
        return 1e-3 * (jnp.tanh(jnp.tanh(jnp.tanh(x.astype("float16") @ p["a"]) @ p["b"]) @ p["c"]) @ p["d"])

    small = dk.shrink(apply, TOKENS, variables=params, widths={"b": 3, "c": 3}, tune=10)
    assert small.error < 0.02 and {array.dtype for array in small.variables.values()} == {np.dtype("float16")}


def test_a_custom_derivative_survives():
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, gradient: (gradient,))
    params = {"up": zoo.Draw(0)(8, zoo.twice(4, 2), scale=3), "down": zoo.Draw(1)(8, 2)}

    def apply(p, x):
        return rounded((x @ p["up"]).reshape(-1, 5, 8)) @ p["down"]

    small = halved(apply, params, TOKENS)
    gradient = jax.grad(lambda variables: small.apply(variables, TOKENS).sum())(small.variables)["up"]
    expected = np.outer(TOKENS.sum(axis=(0, 1)), np.sum(small.variables["down"], axis=1))
    assert not small.standalone
    np.testing.assert_allclose(gradient, expected, rtol=1e-3, atol=1e-3)


def shuffled(p, x):
    return jax.image.resize(
        x.reshape(-1, 5, 3, 2).transpose(0, 1, 3, 2).reshape(-1, 10, 3), (len(x), 5, 6), "linear"
    )


REASONS = {
    "normalised together": lambda p, h: zoo.norm(h) @ p["down"],
    "`cumsum`": lambda p, h: jnp.cumsum(h, axis=2) @ p["down"],
    "no parameter makes its inputs": lambda p, h: shuffled(p, h) @ p["down"],
    "a part of the model's output": lambda p, h: (h, h @ p["down"]),
    "computed before it is used": lambda p, h: h @ (p["down"] / jnp.linalg.norm(p["down"])),
    "tied": lambda p, h: (h @ p["down"]) @ p["down"].T,
    "in a branch": lambda p, h: jax.lax.cond(h.sum() > 0, lambda: h @ p["down"], lambda: h[..., :2]),
}


@pytest.mark.parametrize("reason", REASONS)
def test_what_cannot_shrink_has_a_true_reason(reason):
    params = {"up": np.ones((8, 6), "f"), "down": np.ones((6, 2), "f")}
    model = read_model(lambda p, x: REASONS[reason](p, jnp.tanh(x @ p["up"])), TOKENS, params)
    assert not model.stacks and reason in model.left_whole["down"]


EXPERTS = {
    "side by side": lambda w, h: jnp.einsum("bef,efd->bed", h, w),
    "the data pick one": lambda w, h: jnp.einsum("btf,btfd->btd", h, w[h[..., :5].argmax(-1)]),
    "inside `ragged_dot": lambda w, h: jax.lax.ragged_dot(h[:, 0], w, jnp.full(5, len(h) // 5)),
    "pick it by an index": lambda w, h: jax.lax.fori_loop(0, 5, lambda step, h: h @ w[step], h),
    "of type int8": lambda w, h: h @ w[0].astype(jnp.float32),
}


@pytest.mark.parametrize("reason", EXPERTS)
def test_stacks_that_cannot_shrink_have_a_true_reason(reason):
    params = {"up": np.ones((8, 6), "f"), "stack": np.ones((5, 6, 6), "int8" if "int8" in reason else "f")}
    model = read_model(lambda p, x: EXPERTS[reason](p["stack"], jnp.tanh(x @ p["up"])), TOKENS, params)
    assert not model.stacks and reason in model.left_whole["stack"]


def test_masked_logits_hide_no_wrong_model():
    """Logits that are masked with a huge constant must not hide that the code divides by its width."""

    def apply(p, x):
        logits = jnp.tanh(x @ p["up"]) @ p["down"] / len(p["down"])
        return jnp.where(np.arange(3)[None, None] < 2, logits, -1e9)

    params = {"up": zoo.Draw(0)(8, zoo.twice(6)), "down": zoo.Draw(1)(6, 3)}
    small = halved(apply, params, TOKENS, loss="kl")
    np.testing.assert_allclose(jax.jit(small.model)(TOKENS), jax.jit(apply)(params, TOKENS), atol=1e-3)


def test_a_fixed_batch_size_is_explained():
    with pytest.raises(TypeError, match="for any number of examples"):
        dk.analyze(lambda w, x: x.reshape(192, 40) @ w, TOKENS, variables=np.ones((40, 2), "f"))


def test_inputs_with_labels_get_advice():
    apply, params = zoo.transformer(["dense"])
    with pytest.raises(ValueError, match="pass X alone"):
        dk.analyze(apply, (TOKENS, np.zeros(len(TOKENS))), variables=params)
    with pytest.raises(ValueError, match="needs its parameters, as variables="):
        dk.analyze(apply, TOKENS)
