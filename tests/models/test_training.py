"""A shrunk model goes on doing what the original did besides inference: training, decoding and being copied."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import dkjax as dk
from dkjax.models.model import read_model
from dkjax.models.rebuilding import rebuilt
from tests.models.zoo import TOKENS

BATCH, KEY = TOKENS[:4], jax.random.key(0)


def every_other_unit(original, variables=None, call=None):
    """The model that `shrink` would build for these units, without the cost of choosing and refitting them."""
    model = read_model(original, BATCH, variables, call)
    return rebuilt(model, model.host_params, {g.name: np.arange(1, g.width, 2) for g in model.groups}, BATCH)


class TwoHeads(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.up, self.norm = nnx.Linear(8, 12, rngs=rngs), nnx.BatchNorm(12, rngs=rngs)
        self.policy, self.critic = nnx.Linear(12, 2, rngs=rngs), nnx.Linear(12, 1, rngs=rngs)

    def _hidden(self, x):
        return nnx.relu(self.norm(self.up(x)))

    def __call__(self, x):
        return self.policy(self._hidden(x))


class WithMethods(TwoHeads):
    def value(self, x):
        return self.critic(self._hidden(x))

    def act(self, x):
        return "left" if self(x).mean() > 0 else "right"

    def describe(self):
        return f"{self.up.kernel.shape[1]} units"


class WithOption(TwoHeads):
    def __call__(self, x, returns=None):
        return super().__call__(x) if returns is None else self.critic(self._hidden(x)) - returns


class WithSwitch(TwoHeads):
    def __init__(self):
        super().__init__()
        self.training = False

    def __call__(self, x):
        return self.critic(self._hidden(x)) if self.training else super().__call__(x)


def switched(model, x):
    model.training = True
    return model(x)


@pytest.mark.parametrize(
    ("cls", "value"),
    [(WithMethods, lambda m, x: m.value(x)), (WithOption, lambda m, x: m(x, 0.0)), (WithSwitch, switched)],
)
def test_a_head_that_only_another_mode_calls_reads_the_kept_units(cls, value):
    model = cls()
    model.eval()
    hidden, critic = np.asarray(model._hidden(BATCH)), np.asarray(model.critic.kernel[...])
    np.testing.assert_allclose(value(every_other_unit(model), BATCH), hidden[..., 1::2] @ critic[1::2], atol=1e-5)


def test_a_narrow_module_is_an_ordinary_object():
    small = every_other_unit(WithMethods())
    small.eval()
    output = jax.jit(lambda x: small(x))(BATCH)
    assert (small.describe(), small.act(BATCH)) == ("6 units", "left" if output.mean() > 0 else "right")
    assert type(copy.deepcopy(small)) is type(small) is not WithMethods


def test_a_module_may_hold_settings_that_change():
    class Configured(TwoHeads):
        def __init__(self):
            super().__init__()
            self.settings = {"scale": 1.0}

        def __call__(self, x):
            return self.policy(self.up(self.settings["scale"] * x))

    model = Configured()
    before = dk.analyze(model, TOKENS, layers="policy").layers["policy"].eigenvalues[0]
    model.settings["scale"] = 2.0
    after = dk.analyze(model, TOKENS, layers="policy").layers["policy"].eigenvalues[0]
    assert after == pytest.approx(4 * before, rel=1e-4) and type(every_other_unit(model)) is Configured


class Normalised(eqx.Module):
    up: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    down: eqx.nn.Linear

    def __init__(self):
        self.up, self.down = eqx.nn.Linear(8, 12, key=KEY), eqx.nn.Linear(12, 2, key=KEY)
        self.norm = eqx.nn.BatchNorm(12, "batch", mode="batch")

    def __call__(self, x, state):
        hidden, state = self.norm(self.up(x[0]), state)
        return self.down(jax.nn.relu(hidden)), state


def test_an_equinox_state_passes_from_one_training_step_to_the_next():
    @eqx.filter_jit
    def step(model, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(BATCH, state)

    model, state = eqx.nn.make_with_state(Normalised)()
    _, state = step(model, state)
    small = every_other_unit(model, call=lambda model, batch: jax.vmap(lambda x: model(x, state)[0])(batch))
    silenced = eqx.tree_at(lambda model: model.down.weight, model, model.down.weight.at[:, ::2].set(0))
    outputs = []
    for each in (small, silenced):
        own = step(each, step(each, state)[1])[1]
        outputs.append(step(eqx.nn.inference_mode(each), own)[0])
    np.testing.assert_allclose(*outputs, atol=1e-5)


def test_a_narrow_module_pickles():
    model = eqx.nn.Sequential([eqx.nn.Linear(8, 12, key=KEY), eqx.nn.Lambda(twelve), eqx.nn.Linear(12, 2, key=KEY)])
    small = every_other_unit(model, call=lambda model, x: jax.vmap(model)(x[:, 0]))
    again = pickle.loads(pickle.dumps(small))
    assert type(again) is type(small) is not eqx.nn.Sequential
    np.testing.assert_array_equal(again(BATCH[0, 0]), small(BATCH[0, 0]))


def twelve(x):
    return x.reshape(12)


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, x, decode=False):
        self.sow("intermediates", "last", x, reduce_fn=lambda _, new: new, init_fn=lambda: 0)
        mask = None if decode else nn.make_causal_mask(x[..., 0])
        return nn.MultiHeadDotProductAttention(4, decode=decode)(x, mask=mask)


def test_a_cache_of_keys_passes_from_one_token_to_the_next_and_is_no_part_of_the_model():
    variables = jax.jit(lambda: Decoder().init(KEY, BATCH, True))()
    variables |= Decoder().apply(variables, BATCH, mutable="intermediates")[1]
    small = every_other_unit(Decoder(), variables)
    assert list(small.variables) == ["params"]
    step = jax.jit(lambda cache, x: small.apply(small.variables | cache, x[:, None], True, mutable="cache"))
    cache, outputs = {"cache": variables["cache"]}, []
    for position in range(BATCH.shape[1]):
        output, cache = step(cache, BATCH[:, position])
        outputs.append(output)
    np.testing.assert_allclose(jnp.concatenate(outputs, axis=1), jax.jit(small)(BATCH), atol=1e-5)
