"""A scanned transformer and a ResNet, trained here and shrunk to half their multiply-adds, against other selectors.

The figure is the mean KL divergence from the original on test inputs. Each peer is tried as it is usually run, with
as many Adam steps as dkjax tunes for, and also with dkjax's own refit and tuning, so that only the choice of units
differs. The peers pick their criterion and their learning rate on the test inputs, which flatters them.
"""

import copy
import pickle
from pathlib import Path
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import log_softmax

import dkjax as dk
from dkjax.models.model import read_model
from dkjax.models.removal import narrowed
from dkjax.shrinking.cutting import Cutter
from experiments.harness import Results, parser, show, timed, warm_seconds
from experiments.models import scanned

RATES = (3e-4, 1e-3, 3e-3)


class Contest:
    def __init__(self, apply, params, x, test, args):
        self.apply, self.params, self.x, self.test, self.seed = apply, jax.device_put(params), x, test, args.seed
        if args.quick:
            self.x, self.test = x[:32], test[:128]
        self.steps, self.effort, self.rows = args.steps, 1e-9 if args.quick else 1, []
        self.forward, self.model = jax.jit(apply), read_model(apply, x, params)
        self.log_p = log_softmax(self.logits(params), axis=-1)

    def logits(self, params):
        with jax.default_matmul_precision("highest"):
            return np.vstack([self.forward(params, part) for part in np.split(self.test, len(self.test) // 128)])

    def score(self, selector, fitting, params, seconds=np.nan):
        kl = np.mean(np.sum(np.exp(self.log_p) * (self.log_p - log_softmax(self.logits(params), axis=-1)), axis=-1))
        flops = [model.flops.total for model in (read_model(self.apply, self.x, params), self.model)]
        row = {"selector": selector, "fitting": fitting, "KL": kl, "flops": flops[0] / flops[1], "seconds": seconds}
        self.rows.append(row)
        print(*row.values(), flush=True)
        return kl

    def shrink(self, tune, **size):
        options = {
            "variables": self.params,
            "loss": "kl",
            "validation": self.test,
            "seed": self.seed,
            "effort": self.effort,
        }
        return dk.shrink(self.apply, self.x, tune=tune and self.steps, **options | size)

    def ours(self, tunings):
        for tune in tunings:
            small, seconds = timed(lambda tune=tune: self.shrink(tune, flops=0.5))
            self.score("dkjax", "refit and tuning" if tune else "refit", small.variables, seconds)
        batch = jax.device_put(self.test[:256])
        runs = [lambda params=params: self.forward(params, batch) for params in (self.params, small.variables)]
        before, after = np.min([[warm_seconds(run) for run in runs] for _ in range(5)], axis=0)
        self.rows[-1] |= {"speed-up": before / after}
        print(small)
        return small.widths

    def with_our_fitting(self, selector, kept, tune):
        """dkjax's refit, corrections and tuning, on the units that a peer chose."""
        widths = {name: len(kept[stack[0].name]) for name, stack in self.model.stacks.items()}
        with patch.object(Cutter, "choose", lambda _, group, problem, width: kept[group.name]):
            small = self.shrink(tune, widths=widths)
        return self.score(selector, "refit and tuning" if tune else "refit", small.variables)


def training_steps(args):
    return 3 if args.quick else 1000


def trained_once(args, train):
    """Training is the longest part, so its result is kept beside the figures."""
    path = args.out / f"half_cost_{args.model}_{args.seed}_{training_steps(args)}.pickle"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(train()))
    return pickle.loads(path.read_bytes())


def unit_scores(params, tokens):
    """For each criterion, a score for every head and unit of every block."""

    def by_unit(out, down):
        return {"blocks.out": out.reshape(len(out), -1, scanned.HEAD_SIZE).sum(-1), "blocks.down": down}

    def gate_gradients(sequence):
        gradient = jax.grad(scanned.next_byte_loss)(params, sequence[None])["blocks"]
        return by_unit(*(jnp.sum(gradient[name] * params["blocks"][name], axis=-1) for name in ("out", "down")))

    gates = jax.jit(lambda tokens: jax.lax.map(gate_gradients, tokens, batch_size=16))(tokens)
    squares = jax.tree.map(np.square, params["blocks"])
    heads = sum(np.split(squares["qkv"].sum(1), 3, axis=-1)) + squares["out"].sum(-1)
    return {
        "magnitude": by_unit(heads, squares["up"].sum(1) + squares["down"].sum(-1)),
        "Taylor": jax.tree.map(lambda gate: np.abs(gate).mean(0), gates),
        "Fisher": jax.tree.map(lambda gate: np.square(gate).mean(0), gates),
    }


def transformer(args):
    random = np.random.default_rng(args.seed)
    train, test = (
        scanned.sequences((args.data / f"wikitext2.{part}.txt").read_text("utf-8")) for part in ("valid", "test")
    )
    batches = train[random.integers(len(train), size=(2 * training_steps(args), 16))]
    params = trained_once(
        args,
        lambda: scanned.descended(scanned.next_byte_loss, scanned.init(args.seed, depth=4), batches, 3e-3, 0.1),
    )
    contest = Contest(scanned.apply, params, random.permutation(train)[:512], random.permutation(test)[:512], args)
    print(f"Test loss: {scanned.next_byte_loss(params, contest.test):.3f} nats a byte")
    ours = contest.ours([False] if args.alone else [False, True])
    if args.alone:
        return contest.rows
    choices = {}
    for criterion, scores in unit_scores(params, contest.x[:512]).items():
        for label, widths in {"dkjax's widths": ours, "even widths": {"blocks.out": 4, "blocks.down": 240}}.items():
            choices[f"{criterion}, {label}"] = {
                f"{name}[{step}]": np.sort(np.argsort(-score)[:width])
                for name, width in widths.items()
                for step, score in enumerate(scores[name])
            }
    best = min(choices, key=lambda name: contest.with_our_fitting(name, choices[name], tune=False))
    contest.with_our_fitting(best, choices[best], tune=True)

    def distillation_loss(student, tokens):
        return optax.softmax_cross_entropy(
            scanned.apply(student, tokens), jax.nn.softmax(scanned.apply(params, tokens))
        ).mean()

    start = contest.model.adapted.build(
        narrowed(contest.model.params, contest.model.stacks, choices[best]), {}
    ).variables
    batches = contest.x[random.integers(len(contest.x), size=(args.steps, 8))]
    for rate in RATES:
        contest.score(best, f"Adam at {rate}", scanned.descended(distillation_loss, start, batches, rate))
    return contest.rows


def resnet(args):
    import torch
    import torch_pruning as tp

    from experiments.models import resnet

    random, device = np.random.default_rng(args.seed), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(args.seed)
    sources = random.permutation(1797)
    (x, labels), (test, truth) = (
        resnet.distorted_digits(random, *pair) for pair in [(sources[400:], 16_384), (sources[:400], 2048)]
    )
    images, labels = torch.tensor(x, device=device), torch.tensor(labels, device=device)
    batches = random.integers(len(x), size=(training_steps(args), 128))
    module = trained_once(
        args, lambda: resnet.descended(resnet.ResNet().to(device), images, labels, batches, 3e-3, 0.05)
    )
    contest = Contest(resnet.apply, resnet.as_params(module), x[:2048], test, args)
    print(f"Test accuracy: {np.mean(contest.log_p.argmax(1) == truth[: len(contest.test)]):.3f}")
    contest.ours([False] if args.alone else [False, True])
    if args.alone:
        return contest.rows

    def pruned(criterion, globally):
        """In small steps, until half the multiply-adds are left."""
        twin, importance = copy.deepcopy(module), getattr(tp.importance, f"{criterion}Importance")()
        options = {
            "pruning_ratio": 0.9,
            "iterative_steps": 60,
            "global_pruning": globally,
            "ignored_layers": [twin.head],
        }
        pruner = tp.pruner.BasePruner(twin, images[:1], importance, max_pruning_ratio=0.9, **options)
        half = tp.utils.count_ops_and_params(module, images[:1])[0] / 2
        while tp.utils.count_ops_and_params(twin, images[:1])[0] > half:
            twin.zero_grad()
            if criterion == "GroupHessian":  # the Fisher criterion, which needs each example's gradient
                importance.zero_grad()
                for row in random.integers(2048, size=64):
                    twin.zero_grad()
                    torch.nn.functional.cross_entropy(twin(images[row][None]), labels[row][None]).backward()
                    importance.accumulate_grad(twin)
            elif criterion == "GroupTaylor":
                torch.nn.functional.cross_entropy(twin(images[:1024]), labels[:1024]).backward()
            pruner.step()
        return twin

    def kept_channels(twin):
        """Told from the running means that remain."""
        left, kept = resnet.as_params(twin), {}
        for group in contest.model.groups:
            name = next(own.parameter.name for own in group.writers if own.parameter.name.endswith("running_mean"))
            kept[group.name] = np.flatnonzero(
                np.isin(contest.model.params[name], left[name.split(".")[0]]["running_mean"])
            )
        return kept

    twins = {
        f"{criterion}, {'global' if globally else 'even'}": pruned(criterion, globally)
        for criterion in ("GroupMagnitude", "GroupTaylor", "GroupHessian")
        for globally in (False, True)
    }
    best = min(twins, key=lambda name: contest.with_our_fitting(name, kept_channels(twins[name]), tune=False))
    contest.with_our_fitting(best, kept_channels(twins[best]), tune=True)
    with torch.no_grad():
        probabilities = module(images[:2048]).softmax(1)
    for rate in RATES:
        tuned = resnet.descended(
            copy.deepcopy(twins[best]), images, probabilities, batches[: args.steps] % 2048, rate
        )
        contest.score(best, f"Adam at {rate}", resnet.as_params(tuned))
    return contest.rows


def main(argv=None):
    options = parser(__doc__)
    options.add_argument("model", choices=["transformer", "resnet"])
    options.add_argument(
        "--data", type=Path, help="for the transformer: folder of wikitext2.valid.txt and .test.txt"
    )
    options.add_argument("--steps", type=int, default=500, help="of tuning")
    options.add_argument("--alone", action="store_true", help="only dkjax without tuning, for its speed-up")
    args = options.parse_args(argv)
    show(Results(f"half_cost_{args.model}", args).get("comparison", globals()[args.model], args))


if __name__ == "__main__":
    main()
