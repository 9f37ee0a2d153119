"""A small ResNet for distorted digits: a PyTorch module, and the same computation as a JAX function."""

import jax
import numpy as np
import torch
from scipy.ndimage import affine_transform
from sklearn.datasets import load_digits
from torch import nn

WIDTHS, STRIDES = (32, 32, 64, 128), (1, 2, 2)


def distorted_digits(random, rows, count):
    """Those of scikit-learn's digits at 16 x 16, each turned, stretched, moved and made noisy at random."""
    images, labels = load_digits(return_X_y=True)
    picks, made = random.choice(rows, count), []
    for image in images[picks].reshape(-1, 8, 8) / 16:
        matrix = 0.6 * (np.eye(2) + 0.2 * random.standard_normal((2, 2)))
        offset = 3.5 - matrix @ (7.5 + 1.5 * random.standard_normal(2))
        made.append(affine_transform(image, matrix, offset, (16, 16), order=1))
    return (np.array(made) + 0.1 * random.standard_normal((count, 16, 16))).astype("f")[..., None], labels[picks]


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first, self.second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = convolution(1, WIDTHS[0], 3), nn.Linear(WIDTHS[-1], 10)
        self.blocks = nn.Sequential(*map(Block, WIDTHS, WIDTHS[1:], STRIDES))

    def forward(self, x):
        return self.head(self.blocks(torch.relu(self.stem(x.permute(0, 3, 1, 2)))).mean((2, 3)))


def as_params(module):
    """Its arrays as a nested dict, with kernels laid out as in Flax."""
    params = {}
    for name, tensor in module.state_dict().items():
        *path, last = name.split(".")
        if tensor.ndim:
            array = tensor.cpu().numpy()
            params.setdefault("/".join(path), {})[last] = (
                array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
            )
    return jax.tree.map(np.ascontiguousarray, params)


def apply(params, images):
    def layer(name, x, stride=1):
        kernel, norm = (
            params[f"{name}/0"]["weight"],
            jax.tree.map(lambda a: a[None, None, None], params[f"{name}/1"]),
        )
        padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)
        return (y - norm["running_mean"]) * (jax.lax.rsqrt(norm["running_var"] + 1e-5) * norm["weight"]) + norm[
            "bias"
        ]

    x = jax.nn.relu(layer("stem", images))
    for index, stride in enumerate(STRIDES):
        shortcut = layer(f"blocks/{index}/shortcut", x, stride) if stride > 1 else x
        inner = jax.nn.relu(layer(f"blocks/{index}/first", x, stride))
        x = jax.nn.relu(layer(f"blocks/{index}/second", inner) + shortcut)
    return x.mean((1, 2)) @ params["head"]["weight"] + params["head"]["bias"][None]


def descended(module, images, targets, batches, rate, decay=0.0):
    """AdamW on the cross-entropy to labels or to probabilities, with a rate that rises and falls."""
    optimizer = torch.optim.AdamW(module.parameters(), rate, weight_decay=decay)
    rise = max(len(batches) // 20, 1)
    for step, batch in enumerate(torch.as_tensor(batches, device=images.device)):
        optimizer.param_groups[0]["lr"] = rate * min(
            (step + 1) / rise, (len(batches) - step) / (len(batches) - rise)
        )
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(images[batch]), targets[batch]).backward()
        optimizer.step()
    return module.eval()
