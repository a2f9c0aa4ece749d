"""Every check of JAX's version, and every import from JAX that may change in any release.

Only Pallas is imported elsewhere, since a change in it must not break `import jaxcompact`.
"""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr, min_dim
from jax.extend import backend, core
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe

Returned = TypeVar("Returned")

NEWEST_TESTED_JAX = (0, 12, 2)
NEWEST_TESTED_WITH_PALLAS = (0, 12, 2)  # This may be older, since JAX's CUDA plugin can lag behind.
# The oldest JAX on which our kernels run on Ampere GPUs. On an older JAX, Mosaic GPU aborts the
# process when it compiles for a GPU below sm_90.
OLDEST_FOR_AMPERE = (0, 11, 0)
# The oldest JAX on which our kernels run on Turing (sm_75). Mosaic GPU is documented only from
# sm_80 on, so our trial launch may fail on Turing, and an older JAX then aborts the process.
OLDEST_FOR_TURING = (0, 11, 2)
# Whether XLA:CPU compiles a loop to native code even if the arrays in the loop's body are large.
WIDE_LOOPS = jax.__version_info__ >= (0, 12, 2)
# In JAX 0.11.1 only, each store in a loop that XLA:CPU compiles to native code rewrites its whole
# array, so the loop takes quadratic time. A loop that XLA interprets still stores in place.
NATIVE_STORES_COPY = jax.__version_info__ == (0, 11, 1)
# From JAX 0.12 on, `jnp.nonzero` traces to one primitive, which is expanded only during lowering.
NONZERO_IS_A_PRIMITIVE = jax.__version_info__ >= (0, 12)
# From this version on, XLA:CPU's top-k orders bfloat16 NaNs by all their bits, not just by sign.
TOP_K_ORDERS_BFLOAT16_NANS = jax.__version_info__ >= (0, 11)
# From this version on, XLA:CPU's sort keeps all the bits of a bfloat16 NaN, not just its sign.
SORT_KEEPS_BFLOAT16_NANS = jax.__version_info__ >= (0, 11, 2)
# From this version on, XLA:CPU sorts integers over twice as fast as JAX 0.11.1 does.
FAST_INTEGER_SORTS = jax.__version_info__ >= (0, 12, 1)
# The value of jit's `inline` argument that inlines during tracing. On older JAX it is True.
INLINE_WHILE_TRACING: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def top_k(x: Any, k: Any, axis: int, is_stable: bool) -> Sequence[Any]:
    """On a JAX whose `top_k` has no `is_stable`, it is always stable."""
    can_be_unstable = "is_stable" in inspect.signature(jax.lax.top_k).parameters
    return jax.lax.top_k(x, k, axis=axis, **{"is_stable": is_stable} if can_be_unstable else {})


def is_newer_than_tested() -> bool:
    return jax.__version_info__ > NEWEST_TESTED_JAX


def has_untested_pallas() -> bool:
    return jax.__version_info__ > NEWEST_TESTED_WITH_PALLAS


def is_older_than(version: tuple[int, ...]) -> bool:
    return jax.__version_info__ < version


def mosaic_gpu_needs_absl() -> bool:
    """Older Mosaic GPU imports absl-py, which JAX doesn't install."""
    return jax.__version_info__ < (0, 11, 0)


def python_is_too_old_for_jax_0_11() -> bool:
    return sys.version_info < (3, 12)


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def get_default_device() -> Any:
    return backend.get_default_device()


def started_platforms() -> list[str]:
    """The platforms of which this process has devices, such as "cuda"."""
    return list(backend.backends())


def holds_arrays(device: Any) -> bool:
    """Whether this process has memory allocated on `device`. A CPU reports none."""
    return bool((device.memory_stats() or {}).get("bytes_in_use"))


def under_compile_time_eval() -> bool:
    return getattr(jax.config, "eager_constant_folding", False)


def uses_shardy() -> bool:
    """Before JAX 0.12, a setting can bring back XLA's older partitioner."""
    return getattr(jax.config, "jax_use_shardy_partitioner", True)


def jaxpr_of(traced: Any) -> Any:
    """JAX 0.10 wraps a jaxpr and its constants in a `ClosedJaxpr`. Later a `Jaxpr` has both."""
    return traced if isinstance(traced, core.Jaxpr) else traced.jaxpr


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | getattr(core, "ClosedJaxpr", core.Jaxpr))


def without_constants(traced: Any) -> core.Jaxpr:
    """The jaxpr, with its constants as its first arguments, so that it may outlive the trace.

    On newer JAX, a jaxpr holds the constants too, and they may be tracers.
    """
    jaxpr = jaxpr_of(traced)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


def called_jaxpr(eqn: Any) -> Any:
    return eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr")


def register_batching(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """`rule(operands, batch axes, **params)` is called only if some operand has a batch axis."""

    def batch(_axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if any(dim is not None for dim in dims):
            return rule(operands, dims, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batch


def register_dce_rule(primitive: core.Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """JAX 0.12 passes another argument between the used results and the equation."""
    pe.dce_rules[primitive] = lambda used, *others: rule(used, others[-1])


def register_partial_eval(primitive: core.Primitive, rewrite: Callable[..., Any]) -> None:
    """Registers a partial-eval rule, `rewrite(operands, which are known, **params)`.

    `rewrite` is called only if some operand is unknown. It computes the results with other
    primitives, or returns None to leave the call as it is.
    """

    def rule(trace: Any, *operands: Any, **params: Any) -> Any:
        known = [trace.to_jaxpr_tracer(x).is_known() for x in operands]
        with core.set_current_trace(trace):
            results = None if all(known) else rewrite(operands, known, **params)
        return results or trace.default_process_primitive(primitive, operands, params)

    pe.custom_partial_eval_rules[primitive] = rule


def register_jet(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """`rule(primals, series, **params)` returns the results, and each one's Taylor series."""
    # Ignore a failure, since jet is experimental and a change in it must not break our import.
    with contextlib.suppress(ImportError, AttributeError):
        _jet().jet_rules[primitive] = rule


def jet_of(fn: Callable[..., Any], primals: Sequence[Any], series: Sequence[Any]) -> Any:
    return _jet().jet2(fn, primals, series)


def _jet() -> Any:
    return importlib.import_module("jax.experimental.jet")


def register_uncached_lowering(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Lets `rule` see its operands' producers. JAX may drop `cacheable`, so that is checked."""
    is_known = "cacheable" in inspect.signature(mlir.register_lowering).parameters
    keywords: dict[str, Any] = {"cacheable": False} if is_known else {}
    mlir.register_lowering(primitive, rule, **keywords)


def wrap_lowering(name: str, rule: Callable[..., Any]) -> Callable[[], None]:
    """Makes `rule(JAX's own rule, ctx, ...)` lower a primitive of JAX's. Returns what undoes that.

    JAX doesn't cache this rule, whose answer depends on more than the equation. Its own rules move
    to a twin of the primitive, for which it caches them as before, and so emits the same code.
    """
    primitive, private = getattr(jax.lax, f"{name}_p"), _private("interpreters.mlir")
    tables = [private._lowerings, *private._platform_specific_lowerings.values()]
    uncached, twin = private._uncacheable_primitives, core.Primitive(primitive.name)
    originals = [(table, table[primitive]) for table in tables if primitive in table]
    twin.multiple_results = primitive.multiple_results
    twin.def_effectful_abstract_eval(primitive.abstract_eval)
    by_jax = mlir.lower_fun(twin.bind, primitive.multiple_results)
    mlir.register_lowering(primitive, functools.partial(rule, by_jax), cacheable=False)
    for table, entry in originals:
        table[twin] = entry
        if table is not private._lowerings:
            del table[primitive]

    def restore() -> None:
        for table, entry in originals:
            table[primitive] = entry
        uncached.discard(primitive)

    return restore


def wrap_nonzero(wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Replaces the function that has `jnp.nonzero`'s code, and returns what undoes that."""
    name, modules = "_nonzero_impl", ["numpy.hijax"]
    if not NONZERO_IS_A_PRIMITIVE:
        name, modules = "nonzero", ["numpy.lax_numpy", "numpy.setops"]
    places = [*map(_private, modules), *([] if NONZERO_IS_A_PRIMITIVE else [jax.numpy])]
    original = getattr(places[0], name)

    def put(function: Any) -> None:
        for place in places:
            setattr(place, name, function)

    put(wrap(original))
    return functools.partial(put, original)


def _private(module: str) -> Any:
    """Imports from `jax._src`. Only `install` calls this, and it copes if a module changes."""
    return importlib.import_module(f"jax._src.{module}")


def devices_of_lowering(ctx: mlir.LoweringRuleContext) -> Sequence[Any] | None:
    """The devices that the program is lowered for, or None for an export, which may run on any."""
    module = ctx.module_context
    client = None if module.lowering_parameters.for_export else module.backend
    return None if client is None else client.devices()


def without_dead_code(fn: Callable[..., Any], *args: Any) -> list[Any]:
    """`fn(*args)` with dead code removed. jit removes it, but `mlir.lower_fun` doesn't."""
    traced = jax.make_jaxpr(fn)(*args)
    jaxpr = without_constants(traced)
    used, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return eval_jaxpr(used, [], *traced.consts, *args)


def lower_custom_partitioning(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    name: str,
    devices: tuple[Any, ...],
    axis_names: Sequence[Sequence[str]],
    partition: Callable[..., Any],
    infer_shardings: Callable[..., Any],
) -> Sequence[Any]:
    """Lowers JAX's `custom_partitioning`, with the callbacks registered under `name`.

    JAX has no public way to choose that name, so this calls JAX's private lowering rule.
    """
    public = importlib.import_module("jax.experimental.custom_partitioning")
    private = importlib.import_module(public.custom_partitioning.__module__)
    results = lambda *_: tuple(jax.lax.full(x.shape, 0, x.dtype) for x in ctx.avals_out)
    mappings = tuple(public.ArrayMapping(*names) for names in axis_names)
    rule = public.SdyShardingRule(mappings[: len(operands)], mappings[len(operands) :])
    partitioned = public.custom_partitioning(results)
    partitioned.def_partition(partition, infer_shardings, None, False, rule)
    (equation,) = jaxpr_of(jax.make_jaxpr(partitioned)(*ctx.avals_in)).eqns

    # JAX's lowering rule reads the devices from the lowering context, where JAX puts them only for
    # its own primitives. So build a context that holds the caller's `devices`.
    module, made = ctx.module_context, list[Any]()
    stand_ins = private.sharding_impls.ShardingContext(len(devices), devices)
    inner = ctx.replace(module_context=module.replace(axis_context=stand_ins, keepalives=made))
    values = private._custom_partitioning_lowering_rule(inner, *operands, **equation.params)
    # Store `name` in a second attribute too, since a JAX setting drops `backend_config` from the
    # compilation cache's key, and different callbacks must never share an executable.
    for attribute in "backend_config", "jaxcompact.callback":
        values[0].owner.attributes[attribute] = mlir.ir.StringAttr.get(name)
    module.add_keepalive(_KeptAlive(private._sharding_callbacks.setdefault(name.encode(), *made)))
    return values


@dataclasses.dataclass(eq=False)
class _KeptAlive:
    """Keeps callbacks alive, but pickles as (), since saving an executable pickles keepalives."""

    callbacks: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def strip_locations(module: Any) -> None:
    """Removes the source locations from an MLIR module, which may still be under construction."""
    passes = importlib.import_module("jax.extend.mlir.passmanager").PassManager
    stripping = passes.parse("builtin.module(strip-debuginfo)", module.context)
    stripping.enable_verifier(False)
    stripping.run(module.operation)


def device_grid_of(sharding: Any, rank: int) -> np.ndarray | None:
    """Device numbers indexed by (shard along each axis, replica), or None if fully replicated."""
    if sharding is None or sharding.is_fully_replicated:
        return None
    in_xla = sharding._to_xla_hlo_sharding(rank)
    counts = in_xla.tile_assignment_dimensions()[:rank]
    return np.reshape(in_xla.tile_assignment_devices(), (*counts, -1))


def sharding_from_grid(grid: np.ndarray, devices: Sequence[Any]) -> Any:
    """The inverse of `device_grid_of`."""
    proto = importlib.import_module("jaxlib.xla_client").OpSharding()
    if grid.size > grid.shape[-1]:
        proto.type = type(proto).Type.OTHER
        proto.replicate_on_last_tile_dim = has_copies = grid.shape[-1] > 1
        proto.tile_assignment_dimensions = grid.shape if has_copies else grid.shape[:-1]
        proto.tile_assignment_devices = grid.ravel().tolist()
    return importlib.import_module("jax.extend.sharding").GSPMDSharding(devices, proto)


def in_fresh_thread(work: Callable[[], Returned]) -> Returned:
    """Runs `work` in a new thread, free of the caller's thread-local trace, mesh and settings."""
    outcome: concurrent.futures.Future[Returned] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Use a plain thread: a ThreadPoolExecutor refuses work once the main thread has ended.
    try:
        threading.Thread(target=run).start()
    except RuntimeError:  # No thread can start at shutdown (Python 3.12.1+) or if none are left.
        with _settings_of_a_fresh_thread():
            contextvars.Context().run(run)
    return outcome.result()


@contextlib.contextmanager
def _settings_of_a_fresh_thread() -> Iterator[None]:
    """Gives each of JAX's settings its global value. The trace and the mesh are settings too.

    Only the transfer guard stays, since jaxlib keeps a copy of that setting.
    """
    with contextlib.ExitStack() as stack:
        for setting in _every_setting():
            stack.callback(setting.set_local, setting.swap_local(setting.get_global()))
        yield


def _every_setting() -> list[Any]:
    """Finds all config objects among the globals of JAX's modules and ours. JAX has no list."""
    packages = "jax", __name__.partition(".")[0]
    modules = [x for name, x in sys.modules.copy().items() if name.partition(".")[0] in packages]
    variables = [x for module in modules for x in list(getattr(module, "__dict__", {}).values())]
    # `jax.make_user_context` returns a UserConfig, which holds the real config object in `_obj`.
    unwrapped = (x._obj if type(x).__name__ == "UserConfig" else x for x in variables)
    return [x for x in unwrapped if hasattr(type(x), "swap_local")]
