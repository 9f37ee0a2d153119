"""A byte-level language model as a plain function, with its blocks stacked under `scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dkjax.training.descent import rise_and_fall

HEAD_SIZE, LENGTH = 16, 64


def init(seed, depth, size=128):
    random = np.random.default_rng(seed)

    def normal(*shape, fan_in):
        return random.standard_normal(shape, "f") / np.float32(fan_in**0.5)

    blocks = {
        "qkv": normal(depth, size, 3 * size, fan_in=size),
        "out": normal(depth, size, size, fan_in=2 * depth * size),
        "up": normal(depth, size, 4 * size, fan_in=size),
        "down": normal(depth, 4 * size, size, fan_in=8 * depth * size),
    }
    blocks |= {f"{name}_bias": np.zeros((depth, weight.shape[-1]), "f") for name, weight in blocks.items()}
    embeddings = {"bytes": normal(128, size, fan_in=4), "places": normal(LENGTH, size, fan_in=16)}
    return embeddings | {"blocks": blocks, "head": normal(size, 128, fan_in=size)}


def apply(params, tokens):
    def block(x, own):
        def dense(name, a):
            return a @ own[name] + own[f"{name}_bias"][None, None]

        qkv = jnp.split(dense("qkv", jax.nn.standardize(x)), 3, axis=-1)
        q, k, v = (part.reshape(*tokens.shape, -1, HEAD_SIZE) for part in qkv)
        x += dense("out", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*tokens.shape, -1))
        return x + dense("down", jax.nn.gelu(dense("up", jax.nn.standardize(x)))), None

    x, _ = jax.lax.scan(block, jnp.asarray(params["bytes"])[tokens] + params["places"][None], params["blocks"])
    return jax.nn.standardize(x) @ params["head"]


def next_byte_loss(params, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(apply(params, tokens)[:, :-1], tokens[:, 1:]).mean()


def sequences(text):
    codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int32)
    return codes[: len(codes) // LENGTH * LENGTH].reshape(-1, LENGTH)


def descended(loss, params, batches, rate, decay=0.0):
    """AdamW over the batches, in order."""
    optimizer = optax.adamw(rise_and_fall(rate, len(batches)), weight_decay=decay)

    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda params, batches: jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0])(
        params, batches
    )
