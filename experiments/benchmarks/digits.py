"""Halving the channels of a convolutional classifier of digits, against Torch-Pruning on the same weights.

The figure is the test images' mean KL divergence from the original. Torch-Pruning gets its best criterion and
its best learning rate, both picked on the test images.
"""

from functools import partial
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch_pruning as tp
from flax import nnx
from scipy.special import log_softmax
from sklearn.datasets import load_digits

import dkjax as dk
from dkjax.training.descent import rise_and_fall
from experiments.harness import Results, parser, show, timed

CHANNELS = (1, 32, 64, 64)
STRIDES = (1, 2, 2)


class Classifier(nnx.Module):
    def __init__(self, rngs):
        shapes = zip(pairwise(CHANNELS), STRIDES, strict=True)
        self.convs = nnx.List(nnx.Conv(*pair, (3, 3), stride, padding=1, rngs=rngs) for pair, stride in shapes)
        self.norms = nnx.List(nnx.BatchNorm(width, momentum=0.9, rngs=rngs) for width in CHANNELS[1:])
        self.head = nnx.Linear(CHANNELS[-1], 10, rngs=rngs)

    def __call__(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.relu(norm(conv(x)))
        return self.head(x.mean(axis=(1, 2)))


def trained(images, labels, seed, steps):
    model, random = Classifier(nnx.Rngs(seed)), np.random.default_rng(seed)
    optimizer = nnx.Optimizer(model, optax.adamw(rise_and_fall(3e-3, steps), weight_decay=0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        optimizer.update(
            model, nnx.grad(lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean())(model)
        )

    for batch in random.integers(len(images), size=(steps, 64)):
        step(model, optimizer, images[batch], labels[batch])
    model.eval()
    return model


def tensor(array, *axes):
    return torch.tensor(np.transpose(np.array(array[...]), axes or None).copy())


def in_torch(model):
    layers = []
    for conv, norm, stride in zip(model.convs, model.norms, STRIDES, strict=True):
        twin, twin_norm = (
            torch.nn.Conv2d(conv.in_features, conv.out_features, 3, stride, 1),
            torch.nn.BatchNorm2d(conv.out_features),
        )
        twin.weight.data, twin.bias.data = tensor(conv.kernel, 3, 2, 0, 1), tensor(conv.bias)
        twin_norm.weight.data, twin_norm.bias.data = tensor(norm.scale), tensor(norm.bias)
        twin_norm.running_mean, twin_norm.running_var = tensor(norm.mean), tensor(norm.var)
        layers += [twin, twin_norm, torch.nn.ReLU()]
    head = torch.nn.Linear(CHANNELS[-1], 10)
    head.weight.data, head.bias.data = tensor(model.head.kernel), tensor(model.head.bias)
    return torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head).eval()


def pruned(model, criterion, x, labels):
    twin, importance = in_torch(model), getattr(tp.importance, criterion)()
    pruner = tp.pruner.BasePruner(twin, x[:1], importance, pruning_ratio=0.5, ignored_layers=[twin[-1]])
    torch.nn.functional.cross_entropy(twin(x), torch.tensor(labels)).backward()  # for the Taylor criterion
    pruner.step()
    return twin


def distilled(twin, x, logits, rate, steps):
    optimizer, schedule = torch.optim.Adam(twin.parameters(), fused=True), rise_and_fall(rate, steps)
    rates, targets = np.asarray(schedule(jnp.arange(steps))), torch.softmax(tensor(logits, 0, 1), dim=1)
    for batch, now in zip(torch.randint(len(x), (steps, 128)), rates, strict=True):
        optimizer.param_groups[0]["lr"] = float(now)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(x[batch]), targets[batch]).backward()
        optimizer.step()
    return twin


def compare(seed, quick):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(images))
    images, labels = (images[order].reshape(-1, 8, 8, 1) / 16).astype("f"), labels[order]
    (test, train), steps = np.split(images, [400]), 5 if quick else 1000
    model, x, x_test = (
        trained(train, labels[400:], seed, steps),
        tensor(train, 0, 3, 1, 2),
        tensor(test, 0, 3, 1, 2),
    )
    log_p = log_softmax(np.asarray(model(test), float), axis=1)
    np.testing.assert_allclose(in_torch(model)(x_test).detach(), model(test), atol=1e-3)
    torch.manual_seed(seed)

    def row(method, work):
        small, seconds = timed(work)
        logits = np.asarray(small(x_test).detach() if isinstance(small, torch.nn.Module) else small(test), float)
        kl = np.mean(np.sum(np.exp(log_p) * (log_p - log_softmax(logits, axis=1)), axis=1))
        return {
            "method": method,
            "KL": kl,
            "accuracy": np.mean(logits.argmax(1) == labels[:400]),
            "seconds": seconds,
        }

    def ours(tune):
        widths = [width // 2 for width in CHANNELS[1:]]
        return lambda: (
            dk.shrink(model, train, widths=widths, loss="kl", validation=test, tune=tune, seed=seed).model
        )

    criteria = [f"{name}Importance" for name in ("GroupMagnitude", "BNScale", "LAMP", "FPGM", "GroupTaylor")]
    rows = [row(name, lambda name=name: pruned(model, name, x, labels[400:])) for name in criteria]
    best = min(rows, key=lambda found: found["KL"])["method"]
    for rate in (1e-3, 3e-3, 1e-2):
        start = pruned(model, best, x, labels[400:])
        rows.append(row(f"{best}, tuned at {rate}", partial(distilled, start, x, model(train), rate, steps)))
    return [row("original", lambda: model), *rows, row("dkjax, untuned", ours(False)), row("dkjax", ours(steps))]


def main(argv=None):
    args = parser(__doc__).parse_args(argv)
    show(Results("digits", args).get("comparison", compare, args.seed, args.quick))


if __name__ == "__main__":
    main()
