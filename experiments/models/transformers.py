"""GPT-2 and BERT as short NNX modules that load published weights from huggingface.co."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import load_file


def download(name, file):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file))


def tokenize(name, text, sequences, length):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(download(name, "tokenizer.json")))
    tokenizer.no_truncation()
    ids = tokenizer.encode(text[: 8 * sequences * length], add_special_tokens=False).ids
    return np.array(ids[: sequences * length], np.int32).reshape(sequences, length)


def linear(weight, bias):
    layer = nnx.eval_shape(lambda: nnx.Linear(*weight.shape, rngs=nnx.Rngs(0)))
    layer.kernel, layer.bias = nnx.Param(jnp.asarray(weight)), nnx.Param(jnp.asarray(bias))
    return layer


def layer_norm(weight, bias, epsilon):
    layer = nnx.LayerNorm(len(weight), epsilon=epsilon, use_fast_variance=False, rngs=nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = weight, bias
    return layer


def attend(qkv, heads, causal):
    q, k, v = (part.reshape(*part.shape[:2], heads, -1) for part in jnp.split(qkv, 3, axis=-1))
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal).reshape(*qkv.shape[:2], -1)


class GPTBlock(nnx.Module):
    def __init__(self, pair, heads):
        self.heads = heads
        self.norm1, self.norm2 = layer_norm(*pair("ln_1"), 1e-5), layer_norm(*pair("ln_2"), 1e-5)
        self.qkv, self.out = linear(*pair("attn.c_attn")), linear(*pair("attn.c_proj"))
        self.up, self.down = linear(*pair("mlp.c_fc")), linear(*pair("mlp.c_proj"))

    def __call__(self, x):
        x = x + self.out(attend(self.qkv(self.norm1(x)), self.heads, causal=True))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class GPT(nnx.Module):
    """Token ids to logits."""

    def __init__(self, name):
        config = json.loads(download(name, "config.json").read_text())
        weights = {
            k.removeprefix("transformer."): v for k, v in load_file(download(name, "model.safetensors")).items()
        }

        def pair(prefix):
            return lambda part: (weights[f"{prefix}{part}.weight"], weights[f"{prefix}{part}.bias"])

        self.words, self.places = (nnx.Param(jnp.asarray(weights[f"{key}.weight"])) for key in ("wte", "wpe"))
        self.blocks = nnx.List(
            GPTBlock(pair(f"h.{index}."), config["n_head"]) for index in range(config["n_layer"])
        )
        self.norm = layer_norm(*pair("")("ln_f"), 1e-5)

    def __call__(self, tokens):
        x = self.words[tokens] + self.places[None, : tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.norm(x) @ self.words[...].T


class BertBlock(nnx.Module):
    def __init__(self, pair, heads):
        self.heads = heads
        parts = [pair(f"attention.self.{part}") for part in ("query", "key", "value")]
        self.qkv = linear(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))
        self.out = linear(*pair("attention.output.dense"))
        self.up, self.down = linear(*pair("intermediate.dense")), linear(*pair("output.dense"))
        self.norm1 = layer_norm(*pair("attention.output.LayerNorm"), 1e-12)
        self.norm2 = layer_norm(*pair("output.LayerNorm"), 1e-12)

    def __call__(self, x):
        x = self.norm1(x + self.out(attend(self.qkv(x), self.heads, causal=False)))
        return self.norm2(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class Bert(nnx.Module):
    """Token ids to the last hidden states."""

    def __init__(self, name):
        config, weights = (
            json.loads(download(name, "config.json").read_text()),
            load_file(download(name, "model.safetensors")),
        )

        def pair(prefix):
            return lambda part: (weights[f"{prefix}{part}.weight"].T, weights[f"{prefix}{part}.bias"])

        words, places, kinds = (
            weights[f"embeddings.{key}_embeddings.weight"] for key in ("word", "position", "token_type")
        )
        self.words, self.places = nnx.Param(jnp.asarray(words)), nnx.Param(jnp.asarray(places + kinds[0]))
        self.norm = layer_norm(*pair("embeddings.")("LayerNorm"), 1e-12)
        layers = range(config["num_hidden_layers"])
        self.blocks = nnx.List(
            BertBlock(pair(f"encoder.layer.{index}."), config["num_attention_heads"]) for index in layers
        )

    def __call__(self, tokens):
        x = self.norm(self.words[tokens] + self.places[None, : tokens.shape[1]])
        for block in self.blocks:
            x = block(x)
        return x
