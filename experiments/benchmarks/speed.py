"""Every public entry, cold and warm, at three sizes, against its fastest peer, on JAX's default device.

Each contender has a process of its own. Cold is its first call, after imports; warm is the next. A command is
timed whole, first with an empty compilation cache. A peer counts if its error is within 5% of dkjax's or lower,
and is stopped at three times dkjax's cold time; ">" marks a row in which none counted.
"""

import importlib
import multiprocessing
import os
import resource
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import jax
import numpy as np

import dkjax as dk
from experiments.benchmarks import jobs
from experiments.harness import Results, parser, timed, warm_seconds

PATIENCE, SLACK = 3, 1.05
SHORT = 10  # seconds; a peer that takes longer is not run again


def product_rate(send):
    a = jax.numpy.ones((2048 if jax.default_backend() == "cpu" else 8192,) * 2)
    multiply = jax.jit(lambda a: jax.numpy.matmul(a, a, precision="highest"))
    send({"device": jax.devices()[0].device_kind, "rate": len(a) ** 3 / warm_seconds(lambda: multiply(a), 20)})


def seeded(make, folder, seed):
    jobs.SEED += seed
    return make(folder)


def prepare(send, make):
    job = make()
    send({"size": job.size, "work": job.work, "names": list(job.contenders)})


def contend(send, make, folder, name):
    os.environ["JAX_COMPILATION_CACHE_DIR"] = mkdtemp(dir=folder)  # for commands; this process has read its own
    if name.startswith("PyTorch"):
        importlib.import_module("torch._dynamo")  # which its optimisers import on first use
    if name.startswith("NumPyro"):
        jax.config.update("jax_num_cpu_devices", 2)
    for entry in ("analyze", "shrink", "sample_posterior"):
        getattr(dk, entry)
    run = make().contenders[name]
    send({})
    result, cold = timed(run)
    send({"cold": cold, "error": result if isinstance(result, float) else np.nan})
    repeats = 3 if cold < 3 else int(name == "dkjax" or cold < SHORT)
    warm = min((timed(run)[1] for _ in range(repeats)), default=cold)
    own, commands = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    send({"warm": warm, "GB": (1024 * (commands or own) + device) / 1e9})


def lead(connection, work, *arguments):
    os.setsid()  # so that its workers can be stopped with it
    work(connection.send, *arguments)


def in_process(work, *arguments, limits=(None,)):
    """Gathers one message for each time limit, and stops at the first that is late."""
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process, found = context.Process(target=lead, args=(sender, work, *arguments)), {}
    process.start()
    sender.close()
    try:
        for limit in limits:
            if not receiver.poll(limit):
                break
            found |= receiver.recv()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return found


def measure(make, folder, seed):
    make = partial(seeded, make, folder, seed)
    job = in_process(prepare, make)
    ours = in_process(contend, make, folder, "dkjax", limits=(None,) * 3)
    limit, tried = max(PATIENCE * ours["cold"], 3), []
    for name in job["names"][1:]:
        found = in_process(contend, make, folder, name, limits=(None, limit, None))
        counts = bool(found) and not found["error"] > SLACK * ours["error"]
        tried.append({"name": name, "counts": counts, "cold": limit, "warm": limit} | found)
        limit = min(limit, 1.5 * found["cold"]) if counts else limit
    return job | ours | {"peers": tried}


def row(entry, found, rate):
    share = found["work"] / found["warm"] / rate
    cells = {"Entry": f"`{entry}`", "Size": found["size"]} | {"Cold, s": f"{found['cold']:.3g}"}
    cells |= {"Warm, s": f"{found['warm']:.3g}", "Peak GB": f"{found['GB']:.1f}"}
    cells |= {"Of the product rate": f"{share:.0%}" if share > 0 else "", "Fastest peer": "", "Speed-up, cold": ""}
    cells["Warm"] = ""
    if found["peers"]:
        counted = [peer for peer in found["peers"] if peer["counts"]]
        best = min(counted, key=lambda peer: peer["warm"]) if counted else found["peers"][-1]
        cold, warm = (f"{'' if counted else '> '}{best[run] / found[run]:.2g}" for run in ("cold", "warm"))
        cells |= {"Fastest peer": best["name"], "Speed-up, cold": cold, "Warm": warm}
    return cells


def main(argv=None):
    options = parser(__doc__)
    options.add_argument("entries", nargs="*", metavar="ENTRY", help=f"some of {list(jobs.JOBS)}; by default all")
    args = options.parse_args(argv)
    entries = vars(args).pop("entries") or list(jobs.JOBS)
    os.environ |= {"PYTHONWARNINGS": "ignore", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    multiprocessing.set_forkserver_preload(["experiments.benchmarks.speed"])
    jax.config.update("jax_platforms", "cpu")  # this process must leave the accelerator to the others
    results, cells = Results("speed", args), None
    machine = results.get("machine", in_process, product_rate)
    print(f"Device: {machine['device']}, {2 * machine['rate'] / 1e9:,.0f} GFLOP/s in float32 products\n")
    with TemporaryDirectory() as folder:
        for entry in entries:
            for index, make in enumerate(jobs.JOBS[entry][: 1 if args.quick else None]):
                found = results.get(f"{entry}/{index}", measure, make, Path(folder), args.seed)
                first, cells = not cells, row(entry, found, machine["rate"])
                for line in [cells, ["---"] * len(cells)] * first + [cells.values()]:
                    print("|", " | ".join(line), "|", flush=True)


if __name__ == "__main__":
    main()
