"""Narrowing a pretrained transformer's feed-forward blocks, against the usual one-shot rules.

All methods see the same 128 x 256 tokens of WikiText-2's validation text, and are scored on 16 x 256 of its
test text: by KL divergence for distilgpt2, and by the hidden states' relative squared change for MiniLM.
"""

import resource
from functools import cache, partial
from pathlib import Path
from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import dkjax as dk
from dkjax.models.adapters import adapt
from dkjax.shrinking.least_squares import LeastSquares
from experiments.benchmarks.elimination import eliminated
from experiments.harness import Results, parser, show, timed, warm_seconds
from experiments.models.transformers import GPT, Bert, tokenize

MODELS = {
    "distilgpt2": (GPT, "distilbert/distilgpt2", "kl"),
    "minilm": (Bert, "sentence-transformers/all-MiniLM-L6-v2", "rms"),
}
RULES = ("magnitude", "FLAP's rule", "top leverage, refit", "backward elimination, refit")
outputs = nnx.jit(lambda model, tokens: model(tokens))


def one_shot(rule, model, spectra, keep):
    params = dict(adapt(model).params)
    for name, spectrum in spectra.items():
        up, width = name.replace("down", "up"), round(keep * spectrum.width)
        incoming, weight = (np.asarray(params[f"{layer}.kernel"], float) for layer in (up, name))
        problem = LeastSquares.of_layer(spectrum.mean, spectrum.covariance, weight, bias=True)
        if rule == "magnitude":
            order = np.argsort(-np.sum(incoming**2, axis=0) - np.sum(weight**2, axis=1))
        elif rule == "FLAP's rule":
            order = np.argsort(-np.diag(spectrum.covariance) * np.sum(weight**2, axis=1))
        elif rule == "top leverage, refit":
            order = np.argsort(-spectrum.leverage(spectrum.trace / spectrum.width))
        else:
            order = eliminated(problem.gram, problem.cross, width)
        kept, dropped = order[:width], order[width:]
        shift = 0 if rule == "magnitude" else spectrum.mean[dropped] @ weight[dropped]
        weight, shift = problem.refit(kept) if rule.endswith("refit") else (weight, shift)
        params[f"{name}.kernel"], params[f"{name}.bias"] = weight[kept], params[f"{name}.bias"] + shift
        params[f"{up}.kernel"], params[f"{up}.bias"] = incoming[:, kept], params[f"{up}.bias"][kept]
    return adapt(model).build(jax.device_put(params), {})


@jax.jit
def language_scores(reference, logits, tokens):
    log_p, log_q = jax.nn.log_softmax(reference), jax.nn.log_softmax(logits)
    surprise = -jnp.take_along_axis(log_q[:, :-1], tokens[:, 1:, None], axis=-1)
    return jnp.mean(jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1)), surprise.mean()


def score(original, small, tokens, loss):
    seconds = {"forward seconds": warm_seconds(lambda: jax.block_until_ready(outputs(small, tokens[:2])))}
    if loss == "rms":
        reference = outputs(original, tokens)
        return {
            "error": jnp.mean((outputs(small, tokens) - reference) ** 2) / reference.var((0, 1)).mean()
        } | seconds
    parts = [
        language_scores(outputs(original, part), outputs(small, part), part)
        for part in np.split(tokens, len(tokens) // 2)
    ]
    kl, surprise = np.mean(parts, axis=0)
    return {"error": kl, "perplexity": np.exp(surprise)} | seconds


def main(argv=None):
    options = parser(__doc__)
    options.add_argument("--data", type=Path, required=True, help="folder of wikitext2.valid.txt and .test.txt")
    options.add_argument("--model", choices=MODELS, default="distilgpt2")
    options.add_argument("--keep", type=float, nargs="+", default=[0.5, 0.75])
    args = options.parse_args(argv)
    shares = vars(args).pop("keep")
    results, (module, name, loss) = Results(args.model, args), MODELS[args.model]
    model, length = module(name), 16 if args.quick else 256
    calibration, test = (
        tokenize(name, (args.data / f"wikitext2.{part}.txt").read_text("utf-8"), count, length)
        for part, count in [("valid", 128), ("test", 16)]
    )
    spectra = cache(lambda: dk.analyze(model, calibration, layers="*.down").layers)

    def peer(rule, keep):
        small, seconds = timed(one_shot, rule, model, spectra(), keep)
        return score(model, small, test, loss) | {"seconds": seconds}

    def ours(keep):
        """One call gives both rows, since `tune=False` stops where tuning starts."""
        widths, start, stages = [round(keep * block.down.in_features) for block in model.blocks], perf_counter(), {}

        def progress(stage, done):
            stages.setdefault(stage.split()[0], perf_counter() - start)

        options = {
            "layers": "*.down",
            "loss": loss,
            "tune": 2 if args.quick else True,
            "validation": test,
            "progress": progress,
        }
        small, seconds = timed(partial(dk.shrink, model, calibration, widths=widths, **options))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        untuned = {"error": small.untuned_error ** (2 if loss == "rms" else 1)}
        untuned["seconds"] = seconds - (stages["reporting"] - stages["tuning"])
        tuned = score(model, small.model, test, loss) | {"seconds": seconds, "peak GB": peak}
        return {"dkjax, untuned": untuned, "dkjax": tuned}

    found = {keep: dict(results.get(f"{keep}/dkjax", ours, keep)) for keep in shares}
    for keep in shares:
        found[keep] |= {rule: results.get(f"{keep}/{rule}", peer, rule, keep) for rule in RULES}
    rows = [{"keep": keep, "method": method} | row for keep in shares for method, row in found[keep].items()]
    rows.append({"keep": 1, "method": "original"} | results.get("original", score, model, model, test, loss))
    best = {row["keep"]: row["error"] for row in rows if row["method"] == RULES[-1]}
    show([row | {"over elimination": row["error"] / best.get(row["keep"], np.nan)} for row in rows])


if __name__ == "__main__":
    main()
