"""Small models written as plain functions, in the many ways that people write them.

In each, the second half of every layer's units repeats the first half, so half of them can go at no error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

LENGTH, SIZE = 5, 8
TOKENS = np.random.default_rng(0).standard_normal((192, LENGTH, SIZE), "f")
IMAGES = np.random.default_rng(0).standard_normal((192, 4, 4, 2), "f")


class Draw:
    """Random weights. A size that is given as (runs, units, features) has its units repeated in each run."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __call__(self, *sizes, scale=0.4):
        weight = scale * self.random.standard_normal([np.prod(size) for size in sizes], "f")
        for axis, size in enumerate(sizes):
            if isinstance(size, tuple):
                weight = weight.take(np.arange(np.prod(size)).reshape(size)[:, self.twins(size[1])].ravel(), axis)
        return weight

    @staticmethod
    def twins(units):
        return np.arange(units) % (units // 2)


def twice(units, features=1, runs=1):
    return runs, units, features


class Block(NamedTuple):
    """`apply(params, x)` keeps the shape of x. `widths` are those of its groups."""

    init: object
    apply: object
    widths: tuple


def norm(x):
    return jax.nn.standardize(x)


def attend(q, k, v, bias=0.0):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1]) + bias
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def heads(x, count):
    return x.reshape(*x.shape[:2], count, -1)


def merged(x):
    return x.reshape(*x.shape[:2], -1)


def rotated(x):
    angles = (np.arange(LENGTH)[:, None] / 10.0 ** np.arange(x.shape[-1] // 2))[None, :, None].astype("f")
    even, odd = x[..., ::2], x[..., 1::2]
    pairs = [even * np.cos(angles) - odd * np.sin(angles), even * np.sin(angles) + odd * np.cos(angles)]
    return jnp.stack(pairs, axis=-1).reshape(x.shape)


def fused_rotary(p, x):
    q, k, v = (heads(part, 4) for part in jnp.split(x @ p["qkv"], 3, axis=-1))
    return merged(attend(rotated(q), rotated(k), v)) @ p["out"]


def interleaved_relative(p, x):
    q, k, v = jnp.split(heads(x @ p["qkv"], 4), 3, axis=-1)
    distances = np.abs(np.arange(LENGTH) - np.arange(LENGTH)[:, None])
    return merged(attend(q, k, v, p["table"][distances].transpose(2, 0, 1)[None])) @ p["out"]


def alibi(p, x):
    q, k, v = jnp.einsum("btd,dshf->sbthf", x, p["qkv"])
    slopes, distances = np.array([0.1, 2.0, 0.1, 2.0], "f"), np.abs(np.arange(LENGTH) - np.arange(LENGTH)[:, None])
    bias = -jnp.asarray(slopes)[None, :, None, None] * distances[None, None]
    return jnp.einsum("bthf,hfd->btd", attend(q, k, v, bias), p["out"])


def grouped_builtin(p, x):
    q, k, v = jnp.split(x @ jnp.concatenate([p["q"], p["kv"]], axis=1), [16, 24], axis=-1)
    return merged(jax.nn.dot_product_attention(heads(q, 8), heads(k, 4), heads(v, 4), is_causal=True)) @ p["out"]


def grouped_repeated(p, x):
    k, v = (jnp.repeat(heads(part, 4), 2, axis=2) for part in jnp.split(x @ p["kv"], 2, axis=-1))
    return merged(attend(heads(x @ p["q"], 8), k, v)) @ p["out"]


def one_key(p, x):
    k, v = jnp.split(heads(x @ p["kv"], 2), 2, axis=2)
    return merged(jax.nn.dot_product_attention(heads(x @ p["q"], 4), k, v)) @ p["out"]


def gated(pair):
    return pair[0] * jax.nn.silu(pair[1])


def mlp(up, apply):
    return Block(lambda w: {"up": w(*up), "down": w(6, SIZE)}, lambda p, x: apply(p["up"], x) @ p["down"], (6,))


def attention(apply, out=16, **shapes):
    return Block(lambda w: {name: w(*shape) for name, shape in shapes.items()} | {"out": w(out, SIZE)}, apply, (4,))


BLOCKS = {
    "dense": mlp((SIZE, twice(6)), lambda w, x: jax.nn.softplus(x @ w)),
    "scaled by its width": mlp((SIZE, twice(6)), lambda w, x: jax.nn.relu(x @ w) / w.shape[1]),
    "gates as (2, d, f)": mlp((2, SIZE, twice(6)), lambda w, x: gated(jnp.einsum("btd,gdf->gbtf", x, w))),
    "gates as (d, 2, f)": mlp((SIZE, 2, twice(6)), lambda w, x: gated([x @ w[:, 0], x @ w[:, 1]])),
    "gates in turn": mlp((SIZE, twice(6, 2)), lambda w, x: gated([(h := x @ w)[..., ::2], h[..., 1::2]])),
    "weights first": Block(
        lambda w: {"up": w(twice(6), SIZE), "down": w(SIZE, 6)},
        jax.vmap(jax.vmap(lambda p, x: p["down"] @ jax.nn.squareplus(p["up"] @ x), (None, 0)), (None, 0)),
        (6,),
    ),
    "concatenated": Block(
        lambda w: {"a": w(SIZE, twice(6)), "b": w(SIZE, twice(4)), "down": w(10 + SIZE, SIZE)},
        lambda p, x: jnp.concatenate([jnp.tanh(x @ p["a"]), x, jax.nn.soft_sign(x @ p["b"])], -1) @ p["down"],
        (6, 4),
    ),
    "fused, rotary": attention(fused_rotary, qkv=(SIZE, twice(4, 4, runs=3))),
    "interleaved, relative": attention(interleaved_relative, qkv=(SIZE, twice(4, 12)), table=(LENGTH, twice(4))),
    "ALiBi": Block(lambda w: {"qkv": w(SIZE, 3, twice(4), 4), "out": w(4, 4, SIZE)}, alibi, (4,)),
    "grouped, built in": attention(grouped_builtin, q=(SIZE, twice(4, 4)), kv=(SIZE, twice(4, 2, runs=2))),
    "grouped, repeated": attention(grouped_repeated, q=(SIZE, twice(4, 4)), kv=(SIZE, twice(4, 2, runs=2))),
    "one key for all": attention(one_key, q=(SIZE, twice(4, 4)), kv=(SIZE, 8)),
    "normalised": mlp((SIZE, twice(6)), lambda w, x: norm(x @ w))._replace(widths=()),
    "accumulated": mlp((SIZE, twice(6)), lambda w, x: jnp.cumsum(jnp.tanh(x @ w), axis=2))._replace(widths=()),
}


def transformer(names, seed=0, depth=None):
    """Residual blocks in a row or, given a depth, that many such rows under `scan`."""
    draw = Draw(seed)

    def layer(x, params):
        for name, own in zip(names, params, strict=True):
            x = x + BLOCKS[name].apply(own, norm(x))
        return x, None

    def apply(params, x):
        return (jax.lax.scan(jax.checkpoint(layer), x, params) if depth else layer(x, params))[0]

    layers = [[BLOCKS[name].init(draw) for name in names] for _ in range(depth or 1)]
    return apply, jax.tree.map(lambda *arrays: np.stack(arrays), *layers) if depth else layers[0]


def resnet(seed=0):
    """Channels first: a stem, a depthwise bottleneck, a gate, and a transposed head."""
    w = Draw(seed)
    params = {"stem": w(twice(6), 2, 3, 3), "expand": w(twice(8), 6, 1, 1), "depthwise": w(twice(8), 1, 3, 3)}
    params |= {"project": w(twice(6), 8, 1, 1), "squeeze": w(6, twice(4)), "excite": w(4, twice(6))}

    def apply(p, x):
        stream = jax.nn.relu(jax.lax.conv(x.transpose(0, 3, 1, 2), p["stem"], (1, 1), "SAME"))
        inner = jax.nn.silu(jax.lax.conv(stream, p["expand"], (1, 1), "SAME"))
        inner = jax.lax.conv_general_dilated(inner, p["depthwise"], (1, 1), "SAME", feature_group_count=8)
        stream += jax.lax.conv(jax.nn.relu(inner), p["project"], (1, 1), "SAME")
        gate = jax.nn.sigmoid(jnp.tanh(0.2 * stream.mean((2, 3)) @ p["squeeze"]) @ p["excite"])
        layout = ("NCHW", "OIHW", "NHWC")
        return jax.lax.conv_transpose(
            stream * gate[..., None, None], p["head"], (2, 2), "SAME", None, layout, False
        )

    return apply, params | {"head": w(3, 6, 2, 2)}


def relative_error(output, reference):
    output, reference = (np.asarray(a, float).reshape(-1, a.shape[-1]) for a in (output, reference))
    return np.sqrt(np.sum((output - reference) ** 2) / np.sum((reference - reference.mean(axis=0)) ** 2))
