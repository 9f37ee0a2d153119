"""Checks against Hugging Face's own implementations. They need the `peers` extra."""

import copy
import os

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the peers extra")
transformers = pytest.importorskip("transformers", reason="needs the peers extra")


def test_the_hook_example_beats_dropping_the_same_number_of_units(tmp_path):
    from experiments.models.hugging_face import shrink_gpt2

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_embd": 16, "n_head": 2, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, initializer_range=0.2)).eval()
    *batches, fresh = torch.randint(50, (5, 16, 32))
    shrink_gpt2(copy.deepcopy(model), batches).save_pretrained(tmp_path)
    small, dropped = transformers.GPT2LMHeadModel.from_pretrained(tmp_path), copy.deepcopy(model)
    for block in dropped.transformer.h:
        block.mlp.c_proj.weight.data[32:] = 0
    errors = [(other(fresh).logits - model(fresh).logits).square().mean() for other in (small, dropped)]
    assert small.transformer.h[0].mlp.c_fc.weight.shape == (16, 32)
    assert errors[0] < 0.3 * errors[1]


@pytest.mark.skipif("DKJAX_DOWNLOAD" not in os.environ, reason="downloads weights; set DKJAX_DOWNLOAD=1")
@pytest.mark.parametrize("key", ["distilgpt2", "minilm"])
def test_the_nnx_modules_match_the_reference(key):
    from experiments.benchmarks.transformer import MODELS, outputs

    module, name, loss = MODELS[key]
    tokens = np.random.default_rng(0).integers(30_000, size=(2, 12))
    reference = (transformers.AutoModelForCausalLM if loss == "kl" else transformers.AutoModel).from_pretrained(
        name
    )
    np.testing.assert_allclose(
        outputs(module(name), tokens), reference(torch.tensor(tokens))[0].detach(), atol=2e-3
    )
