"""Races unedited JAX code, installed against stock: single calls, the examples, and a short script.

With the plots extra, --chart draws the examples' figures.
"""

import argparse
import contextlib
import importlib
import io
import statistics
import sys
from unittest import mock

import jax
import numpy as np

import jaxcompact
from benchmarks.harness.peers import describe_machine
from benchmarks.harness.race import Case, jitted, wall_times
from devtools.processes import ROOT, python
from devtools.stock_calls import STOCK, installed, is_as_accurate
from devtools.tables import table

CALLS = [
    *("sort", "argsort", "median", "percentile", "rankdata", "permutation", "unique_counts"),
    *("compress", "flatnonzero", "BCOO.fromdense", "cumsum", "cummax", "partition"),
]
EXAMPLES = {
    "primes": "Primes below 10 million",
    "coo_to_csr": "COO to CSR",
    "dense_to_sparse": "Dense matrix to sparse",
    "roc_auc": "ROC AUC",
    "breadth_first_search": "Breadth-first search",
    "unedited_statistics": "Robust statistics",
    "voxel_downsampling": "Downsampling by voxel",
    "nearest_neighbours": "Nearest neighbours",
    "neighbour_list": "Neighbour list",
    "min_gru": "Training a minGRU",
    "particle_filter": "Particle filter",
    "advantages": "Advantages in reinforcement learning",
    "token_routing": "Routing tokens to experts",
}
WAYS = {"with the kernels": True, "without": False}
REWRITTEN_WAYS = {"rewritten": True, "rewritten, without": False}
_SCRIPT = """import sys, time, jax.numpy as jnp, numpy as np
jnp.zeros(1).block_until_ready()
start = time.perf_counter()
if sys.argv[1] == "installed":
    import jaxcompact
    jaxcompact.install()
calls = jnp.sort, jnp.argsort, jnp.cumsum, jnp.median, lambda x: jnp.nonzero(x < 0.5)[0]
rng = np.random.default_rng(0)
for k in range(int(sys.argv[2])):
    calls[k % len(calls)](jnp.asarray(rng.random(rng.integers(8, 10_000), "f"))).block_until_ready()
print(time.perf_counter() - start)"""


def speedups(contenders, rounds):
    """The time of the contender "stock" over that of each other one."""
    times = wall_times(Case("installed", "", None, contenders), rounds)["wall_ms"]
    return {name: times["stock"] / ms for name, ms in times.items() if name != "stock"}


def compiled_each_way(fn, *args):
    contenders = {"stock": jitted(fn, *args)}
    with installed():
        for name, simd in WAYS.items():
            with jaxcompact.options(simd=simd):
                contenders[name] = jitted(fn, *args)
    return contenders


def race_call(name, length, rounds):
    x = np.random.default_rng(0).standard_normal(length, np.float32)
    fn = lambda x: STOCK[name].call(x, 0, length // 2)
    contenders = compiled_each_way(fn, x)
    before, *others = (each.call() for each in contenders.values())
    assert all(is_as_accurate(fn, [x], before, after, STOCK[name].rounds) for after in others), name
    return speedups(contenders, rounds)


def halves_of_example(name):
    """Runs the example, which checks itself, and returns what it would have timed."""
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        example = importlib.import_module(name)
    with (
        mock.patch.object(example, "print_times") as timing,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        example.main()
    jaxcompact.uninstall()
    ours, theirs, *args = timing.call_args.args
    # One example has no rewritten half, and times two compilations of its one function.
    return (
        (None, example.summarise, args) if hasattr(example, "summarise") else (ours, theirs, args)
    )


def race_example(name, rounds):
    ours, theirs, args = halves_of_example(name)
    # Python's numbers may be static arguments, so they stay out of the traced ones.
    arrays = {k: x for k, x in enumerate(args) if not all(map(np.isscalar, jax.tree.leaves(x)))}
    on_arrays = lambda fn: lambda arrays: fn(*(arrays.get(k, x) for k, x in enumerate(args)))
    contenders = compiled_each_way(on_arrays(theirs), arrays)
    if ours:
        for name, simd in REWRITTEN_WAYS.items():
            with jaxcompact.options(simd=simd):
                contenders[name] = jitted(on_arrays(ours), arrays)
    return speedups(contenders, rounds)


def script_ratio(calls, rounds):
    """The time of a fresh process's eager calls, installed over stock, our import included."""
    seconds = lambda way: float(python("-c", _SCRIPT, way, str(calls), JAX_PLATFORMS="cpu"))
    return statistics.median(seconds("installed") / seconds("stock") for _ in range(rounds))


def draw(examples, picture):
    from matplotlib.figure import Figure

    figure = Figure((8, 0.42 * len(examples) + 1.4), layout="constrained")
    ax, places = figure.subplots(), np.arange(len(examples))
    labels = {
        "with the kernels": "unedited, after install()",
        "rewritten": "rewritten with jaxcompact",
    }
    for shift, (way, label) in zip((-0.2, 0.2), labels.items(), strict=True):
        ratios = np.array([figures.get(way, np.nan) for figures in examples.values()])
        ax.barh(places + shift, ratios - 1, 0.38, left=1, label=label)
        for place, ratio in zip(places + shift, ratios, strict=True):
            if not np.isnan(ratio):
                ax.text(max(ratio, 1), place, f" {ratio:.1f}x", va="center", size=8)
    ax.set(xscale="log", xlim=(0.9, 130), xlabel="stock JAX's time over ours, with the extra simd")
    ax.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], map(str, ticks))
    ax.set_yticks(places, [EXAMPLES[name] for name in examples])
    ax.minorticks_off()
    ax.invert_yaxis()
    ax.set_title("Whole programs on {host}, JAX {jax}".format(**describe_machine([])), size=10)
    ax.legend(loc="lower right")
    figure.savefig(picture, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.installed", description=__doc__)
    add = parser.add_argument
    add("--calls", nargs="*", choices=STOCK, default=CALLS, metavar="NAME")
    add("--lengths", nargs="+", type=int, default=[100_000, 1_000_000, 4_000_000])
    add("--examples", nargs="*", choices=EXAMPLES, default=list(EXAMPLES))
    add("--script-calls", type=int, default=50)
    add("--rounds", type=int, default=3)
    add("--chart", help="the picture to write")
    settings = parser.parse_args(arguments)
    cells = lambda figures, ways: [f"{figures[w]:.2f}" if w in figures else "" for w in ways]
    mean = lambda each: {w: statistics.geometric_mean(f[w] for f in each) for w in WAYS}
    calls = {
        name: mean([race_call(name, length, settings.rounds) for length in settings.lengths])
        for name in settings.calls
    }
    calls |= {"geometric mean": mean(calls.values())} if calls else {}
    print(table(["call", *WAYS], [[name, *cells(calls[name], WAYS)] for name in calls]), flush=True)
    # The examples are quick, so they can afford the rounds that a ratio near 1 needs.
    examples = {name: race_example(name, 5 * settings.rounds) for name in settings.examples}
    ways = [*WAYS, *REWRITTEN_WAYS]
    print(table(["example", *ways], [[name, *cells(examples[name], ways)] for name in examples]))
    if settings.chart:
        draw(examples, settings.chart)
    ratio = script_ratio(settings.script_calls, settings.rounds)
    print(f"An eager script of {settings.script_calls} small calls takes {ratio:.2f}x as long.")


if __name__ == "__main__":
    main()
