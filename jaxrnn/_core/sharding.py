"""Runs a function on each device's own part of its operands, in every kind of mesh.

An array's `Axes` has one entry per axis: a label if the work splits along that axis, None if
every device needs the axis whole. Axes that share a label are split alike.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

Axes = tuple[str | None, ...]
Split = dict[str | None, str | tuple[str, ...]]  # the mesh axes of each label
Specs = tuple[PartitionSpec, ...]
Function = Callable[..., Sequence[jax.Array]]
Sides = tuple[Sequence[Axes], Sequence[Axes]]  # of a function's operands, and of its results

_NO_MESH = jax.sharding.AbstractMesh((), ())


def _device_list_marker() -> ClosedJaxpr:
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="... -> ...")
    return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((), "float32"))


# `split_automatically` needs the device list while lowering. JAX supplies it only to a program
# with a custom_partitioning in some equation or its parameters, so every primitive carries this
# jaxpr, which never runs. The tests of Auto meshes fail if JAX stops looking there.
DEVICE_LIST_MARKER = _device_list_marker()


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks every array as varying along the mesh axes that any of them does.

    The transpose of this mark is the all-reduce of a weight's gradient.
    """
    varying = [jax.typeof(a).mat.varying for a in arrays]
    union = frozenset().union(*varying)
    return [
        jax.lax.pcast(a, tuple(sorted(union - own)), to="varying") if union - own else a
        for a, own in zip(arrays, varying, strict=True)
    ]


def _varying_where_reduced(array: jax.Array) -> jax.Array:
    reduced = jax.typeof(array).mat.reduced
    return jax.lax.pcast(array, tuple(sorted(reduced)), to="varying") if reduced else array


@contextlib.contextmanager
def _auto_pcast() -> Iterator[None]:
    with jax.auto_pcast(True):
        yield


# A decorator. Inside `shard_map`, it lets a function mix varying arrays with others, such as its
# constants. `jax_auto_pcast=False` asks for every such cast to be written out. That is a check of
# the user's own code, and our results have the same types either way.
mixing_freely = _auto_pcast()


def mesh_of(shardings: Sequence[NamedSharding]) -> Mesh | AbstractMesh:
    """The mesh that some of the shardings name; the empty mesh if none does."""
    return next((s.mesh for s in shardings if not s.mesh.empty), shardings[0].mesh)


def split_of(shardings: Sequence[NamedSharding], axes: Sequence[Axes]) -> Split:
    """The mesh axes of each label. Where the arrays disagree, the earlier one decides."""
    split: Split = {}
    taken: set[str] = set()
    for sharding, labels in zip(shardings, axes, strict=True):
        for label, entry in zip(labels, sharding.spec.partitions, strict=False):
            names = set(entry) if isinstance(entry, tuple) else {entry}
            if label is not None and entry and label not in split and not names & taken:
                split[label] = entry
                taken |= names
    return split


def spec_of(split: Split, labels: Axes) -> PartitionSpec:
    return PartitionSpec(*(split.get(label) for label in labels))


def align(arrays: Sequence[jax.Array], axes: Sequence[Axes]) -> list[jax.Array]:
    """In an Explicit mesh, reshards the arrays so that they are split by their labels alone.

    A *reduced* array is replicated, and has an unreduced gradient: a partial sum on each device.
    JAX lets it meet few other arrays, so here it becomes an ordinary one. JAX transposes that step,
    which gives the gradient its type again.
    """
    arrays = list(map(_varying_where_reduced, arrays))
    shardings = [jax.typeof(a).sharding for a in arrays]
    mesh = mesh_of(shardings)
    if not mesh.explicit_axes:
        return list(arrays)
    split = split_of(shardings, axes)
    wanted = [NamedSharding(mesh, spec_of(split, labels)) for labels in axes]
    return [
        a if has == wants else jax.sharding.reshard(a, wants)
        for a, has, wants in zip(arrays, shardings, wanted, strict=True)
    ]


def _by_types(wrap: Callable[..., Function], function: Function, axes: Sides) -> Function:
    """`wrap(function, mesh, operand specs, result specs)`, if the operands' types are sharded."""

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        shardings = [jax.typeof(a).sharding for a in arrays]
        split = split_of(shardings, axes[0])
        if not split:
            return function(*arrays)
        specs = [tuple(spec_of(split, labels) for labels in side) for side in axes]
        return wrap(lambda *a: tuple(function(*a)), mesh_of(shardings), *specs)(*arrays)

    return run


def split_explicitly(function: Function, axes: Sides) -> Function:
    """`function` on each shard of aligned operands in an Explicit mesh."""

    def wrap(f: Function, mesh: Mesh, operands: Specs, results: Specs) -> Function:
        names = set(mesh.explicit_axes)
        return jax.shard_map(
            f, mesh=mesh, axis_names=names, in_specs=operands, out_specs=results, check_vma=False
        )

    return _by_types(wrap, function, axes)


def leave_to_xla(function: Function, axes: Sides) -> Function:
    """For plain operations in an Explicit mesh: `function` sees no shardings; XLA infers them."""

    def wrap(f: Function, mesh: Mesh, _: Specs, results: Specs) -> Function:
        placed = tuple(NamedSharding(mesh, spec) for spec in results)
        return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=placed)

    return _by_types(wrap, function, axes)


class UntilCompiled:
    """Keeps a custom partitioner alive, and is an empty tuple in a pickle.

    JAX attaches the partitioner to the executable, so that it outlives the compiler's calls to it.
    `serialize_executable` would then try to pickle it, together with the MLIR context that it
    holds. An executable that is loaded again is already partitioned, and does not need it.
    """

    def __init__(self, partitioner: object) -> None:
        self._partitioner = partitioner

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return tuple, ()


def split_automatically(function: Function, axes: Sides) -> Function:
    """`function` on each shard, however the compiler comes to shard the labelled axes."""

    def local(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(function(*arrays))

    def partition(
        mesh: Mesh, operands: Sequence[jax.ShapeDtypeStruct], _: object
    ) -> tuple[object, ...]:
        # An exception here aborts the process. The older partitioner may give no sharding.
        shardings = [o.sharding or NamedSharding(mesh, PartitionSpec()) for o in operands]
        split = split_of(shardings, axes[0])

        operands_at, results_at = (
            tuple(NamedSharding(mesh, spec_of(split, labels)) for labels in side) for side in axes
        )

        def on_shard(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            # The compiler calls this, perhaps within `jax.set_mesh`; a shard has no sharding.
            with jax.sharding.use_abstract_mesh(_NO_MESH):
                return local(*arrays)

        return mesh, on_shard, results_at, operands_at

    whole: list[str] = []

    def factor(label: str | None) -> str:
        if label is None:
            whole.append(f"whole{len(whole)}")
        return label or whole[-1]

    sides = (", ".join(" ".join(map(factor, labels)) for labels in side) for side in axes)
    rule = " -> ".join(sides)
    partitioned = custom_partitioning(local)
    partitioned.def_partition(
        partition,
        lambda *args: partition(*args)[2],
        sharding_rule=rule,
        need_replication_factors=tuple(whole),
    )
    return partitioned
