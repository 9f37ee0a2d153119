"""Halving the feed-forward blocks of a PyTorch GPT-2, from hooks alone."""

import torch

import dkjax as dk


@torch.no_grad()
def shrink_gpt2(model, batches, keep=0.5):
    for block in model.eval().transformer.h:  # in order, so that each block sees already shrunk inputs
        up, down = block.mlp.c_fc, block.mlp.c_proj
        moments = dk.Moments.zeros(up.nf)

        def record(module, inputs):
            nonlocal moments
            moments = moments.update(inputs[0])

        with down.register_forward_pre_hook(record):
            for tokens in batches:
                model.transformer(tokens)
        layer = dk.shrink_layer(moments, down.weight, keep=keep)  # GPT-2 stores weights as (in, out)
        up.weight, up.bias = (torch.nn.Parameter(array[..., layer.kept]) for array in (up.weight, up.bias))
        down.weight = torch.nn.Parameter(torch.from_numpy(layer.weight))
        down.bias += torch.from_numpy(layer.bias_shift)
        up.nf = down.nx = model.config.n_inner = len(layer.kept)
    return model
