"""The base classes of the package's primitives, which lower a call on any mesh."""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec

from jaxcompact._core import jax_compat
from jaxcompact._core.auto_mesh.callback import Run, SplitCall, bind_split_call
from jaxcompact._core.auto_mesh.devices import AutoDevices
from jaxcompact._core.auto_mesh.fingerprint import fingerprint
from jaxcompact._core.auto_mesh.probe import why_xla_cannot_call_back
from jaxcompact._core.auto_mesh.splits import Labels, all_along
from jaxcompact._core.choice import Site, choose_plan, find_plan, is_recording, ready_backends
from jaxcompact._core.jax_compat import ShapedArray, ad, core, mlir, xla
from jaxcompact._core.options import Options, current_options
from jaxcompact._core.plans import Call, Decomposition, LeftToXla, Refusal, in_a_plan
from jaxcompact._core.producers import Producer
from jaxcompact._core.rules import constant_jet, constant_jvp
from jaxcompact._core.shards import Exchange, OwnShard
from jaxcompact._core.types import mesh_of, spec_of, type_of_shard, vary_alike, x64_if_needed

AbstractEval = Callable[..., list[ShapedArray]]
LabelAxes = Callable[..., list[Labels] | Refusal]


class ShardwisePrimitive(core.Primitive):
    """A primitive that runs on each device's shards.

    Devices communicate only if XLA has sharded the axis that the primitive scans or searches.

    The results have no derivative, unless a JVP rule is registered.

    `label_axes(operand types, result types, **params)` gives the `Labels` of each of those arrays,
    which say how an auto mesh may split them. By default it may split all but their last axes.
    With None in its place, XLA partitions the primitive's own code.
    """

    multiple_results = True

    def __init__(
        self, name: str, abstract_eval: AbstractEval, label_axes: LabelAxes | None
    ) -> None:
        super().__init__(f"jaxcompact_{name}")
        self._label_axes = label_axes
        # Eager calls use apply_primitive, since jit(bind) would recurse under disable_jit.
        self.def_impl(functools.partial(xla.apply_primitive, self))
        self.def_abstract_eval(lambda *avals, **kw: abstract_eval(*_on_one_mesh(avals), **kw))
        ad.primitive_jvps[self] = functools.partial(constant_jvp, self)
        jax_compat.register_jet(self, functools.partial(constant_jet, self))
        # Register one rule for all platforms. With a rule per platform, an export for CPU and CUDA
        # would have two identical branches, on which jaxlib 0.11.2 aborts.
        mlir.register_lowering(self, self._lower)

    def apply(self, *operands: Array, **params: Any) -> list[Array]:
        """`bind`, under the current options unless `params` has others."""
        return self.bind(*vary_alike(*operands), **{"options": current_options.value, **params})

    def implementation(self, avals: Sequence[Any], site: Site, **params: Any) -> Run:
        """The function that runs on one device's shards, under the call's options."""
        raise NotImplementedError

    def _is_left_to_xla(self, avals: Sequence[Any], site: Site, **params: Any) -> bool:
        """Whether XLA should partition the implementation itself, as it does any other code."""
        return False

    def _exchange(self, avals: Sequence[Any], shards: int, **params: Any) -> Run | None:
        """`run(own shard, *operands)` for a sharded scan or search axis; None to gather it."""
        return None

    def _on_auto_mesh(
        self, avals: Sequence[Any], site: Site, devices: AutoDevices, **params: Any
    ) -> Run:
        """Defers planning to XLA's partitioning callback, if a backend may serve the shards."""
        backends = ready_backends(site, params["options"])
        if self._label_axes is None or (site.devices is not None and not backends):
            return self.implementation(avals, site, **params)
        labels = self._label_axes(avals, site.types[len(avals) :], **params)
        obstacle = why_xla_cannot_call_back(site.devices, devices.are_all)
        obstacle = labels if isinstance(labels, Refusal) else obstacle
        if obstacle or self._is_left_to_xla(avals, site, **params):
            return self.implementation(avals, site._replace(obstacle=obstacle), **params)

        def on_shards(shard: OwnShard | None, arrays: list[Array], results: Any) -> list[Array]:
            with _tracing_a_plan(params["options"], site.types):
                if shard and (exchange := self._exchange(avals, shard.count, **params)):
                    return exchange(shard, *arrays)
                types = [jax.typeof(x) for x in arrays]
                own = site._replace(types=[*types, *results])
                return self.implementation(types, own, **params)(*arrays)

        # Under `explain`, salt the name to miss the compilation cache, so that XLA's callback runs.
        salt = uuid.uuid4() if is_recording() else None
        described = self.name, site.platforms, site.types, devices, sorted(params.items())
        assert not isinstance(labels, Refusal) and site.devices is not None
        call = SplitCall(
            name=fingerprint(described, backends, jax_compat.uses_shardy(), salt),
            types=site.types,
            labels=list(map(_unless_broadcast, labels, site.types)),
            devices=tuple(site.devices[: devices.number]),
            knows_its_devices=devices.are_all,
            run=on_shards,
            can_exchange=lambda shards: self._exchange(avals, shards, **params) is not None,
        )
        return functools.partial(bind_split_call, call)

    def _lower(self, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        avals, devices, options = _without_varying_axes(ctx), AutoDevices.of(ctx), params["options"]
        if devices.number == 1:
            run = self.implementation(avals, Site.of(ctx), **params)
            return lower_on_shards(run, options, ctx, *operands)
        whole = [ShapedArray(aval.shape, aval.dtype) for aval in avals]
        run, mesh = self._on_auto_mesh(whole, Site.of(ctx), devices, **params), mesh_of(avals)
        if mesh.explicit_axes:  # Make the explicit axes auto too, so that XLA infers all shardings.
            results = [NamedSharding(mesh, spec) for spec in _specs(ctx.avals_out)]
            run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=results)
            run = functools.partial(_under_mesh, mesh, run)
        return _lower_plan(run, options, ctx, *operands)


def lower_on_shards(
    run: Run, options: Options, ctx: mlir.LoweringRuleContext, *operands: Any
) -> Any:
    """Lowers a function of one device's shards, on any mesh that has no auto axes."""
    if (mesh := mesh_of(ctx.avals_in)).explicit_axes:
        run = jax.shard_map(
            run,
            mesh=mesh,
            in_specs=tuple(_specs(ctx.avals_in)),
            out_specs=_specs(ctx.avals_out),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )
    return _lower_plan(run, options, ctx, *operands)


def _lower_plan(run: Run, options: Options, ctx: mlir.LoweringRuleContext, *operands: Any) -> Any:
    avals = _without_varying_axes(ctx)
    with _tracing_a_plan(options, [*avals, *ctx.avals_out]):
        return mlir.lower_fun(run)(ctx.replace(avals_in=avals), *operands)


def _without_varying_axes(ctx: mlir.LoweringRuleContext) -> list[Any]:
    """The operands' types without shard_map's varying axes, which make loop carries need casts."""
    return [aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in]


def _specs(avals: Sequence[Any]) -> list[PartitionSpec]:
    return [PartitionSpec(*spec_of(aval)) for aval in avals]


def _under_mesh(mesh: AbstractMesh, run: Run, *operands: Array) -> list[Array]:
    with jax.sharding.use_abstract_mesh(mesh):
        return run(*operands)


@contextlib.contextmanager
def _tracing_a_plan(options: Options, types: Sequence[Any]) -> Iterator[None]:
    x64 = x64_if_needed(*(aval.dtype for aval in types))
    # Turn off JAX's leak checker, which collects garbage after each of a kernel's many traces.
    with x64, jax.check_tracer_leaks(False), current_options(options), in_a_plan(True):
        yield


class ComposedPrimitive(ShardwisePrimitive):
    """Hides `compose(*operands, **params)` from JAX's transformations, to give it its own rules."""

    def __init__(
        self,
        name: str,
        abstract_eval: AbstractEval,
        compose: Run,
        label_axes: LabelAxes | None = all_along,
    ) -> None:
        super().__init__(name, abstract_eval, label_axes)
        self._compose = compose

    def implementation(self, avals: Sequence[Any], site: Site, **params: Any) -> Run:
        del params["options"]
        return functools.partial(self._compose, **params)


def _on_one_mesh(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
    mesh = mesh_of(avals)
    return [aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in avals]


class PlannedPrimitive(ShardwisePrimitive):
    """A primitive that asks the backends for a plan while JAX lowers it.

    `make_call(*operands, **params)` describes a call to them, and is often just a `Call`'s class.
    `inspect(producers, **params)` looks at the operands, and returns further parameters for it.
    """

    # `plan_exchange(call, shards)` returns one device's code for a call whose scanned or searched
    # axis is sharded, or None to make XLA gather that axis. To avoid an import cycle, it is not a
    # constructor argument: the `sharded.py` in the primitive's folder assigns it.
    plan_exchange: Callable[[Any, int], Exchange | None]

    def __init__(
        self,
        name: str,
        abstract_eval: AbstractEval,
        make_call: Callable[..., Call],
        label_axes: LabelAxes = all_along,
        inspect: Callable[..., dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(name, abstract_eval, label_axes)
        self._make_call = make_call
        self.plan_exchange = lambda call, shards: None
        if inspect:
            self._inspect_before_lowering(inspect)

    def _inspect_before_lowering(self, inspect: Callable[..., dict[str, Any]]) -> None:
        """JAX hides the operands' producers from a rule whose result it caches.

        So one rule inspects them, and then binds a twin of the primitive, whose rule is cached.
        """
        twin = core.Primitive(self.name)
        twin.multiple_results = True
        twin.def_abstract_eval(lambda *_, types, **__: types)
        mlir.register_lowering(twin, lambda *args, types, **params: self._lower(*args, **params))

        def lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
            found = inspect([Producer.of(ctx, x) for x in operands], **params)
            params |= {"types": tuple(ctx.avals_out), "inspected": tuple(found.items())}
            return mlir.lower_fun(functools.partial(twin.bind, **params))(ctx, *operands)

        jax_compat.register_uncached_lowering(self, lower)

    def _call(self, operands: Sequence[Any], *, options: Options, **params: Any) -> Call:
        params |= dict(params.pop("inspected", ()))
        call = self._make_call(*operands, **params)
        return dataclasses.replace(call, algorithm=options.algorithm, tile=options.tile)

    def implementation(self, avals: Sequence[Any], site: Site, **params: Any) -> Run:
        """Chooses a plan, and returns the function that runs it on one device's shards."""
        of_types = self._call(list(map(type_of_shard, avals)), **params)
        plan = choose_plan(self.name, of_types, site, params["options"])
        return lambda *arrays: plan.run(self._call(arrays, **params))

    def _is_left_to_xla(self, avals: Sequence[Any], site: Site, **params: Any) -> bool:
        """Planning here also raises errors about options early; in a callback XLA wraps them."""
        plan, _, refusals = find_plan(self._call(avals, **params), site, params["options"])
        return isinstance(plan, Decomposition) or any(isinstance(r, LeftToXla) for r in refusals)

    def _exchange(self, avals: Sequence[Any], shards: int, **params: Any) -> Run | None:
        if exchange := self.plan_exchange(self._call(avals, **params), shards):
            return lambda shard, *arrays: exchange(shard, self._call(arrays, **params))
        return None


def _unless_broadcast(labels: Labels, aval: Any) -> Labels:
    return tuple(None if n == 1 else label for label, n in zip(labels, aval.shape, strict=True))
