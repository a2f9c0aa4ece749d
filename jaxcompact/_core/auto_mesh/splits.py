"""Decides which shard of each of a call's arrays goes to which device.

A call labels the axes of its operands and results. Axes with the same label must be split alike,
and one labelled None must stay whole. XLA only proposes shardings, and reshards to whatever is
asked for here.

It may propose ones that no PartitionSpec can name, such as over half of a mesh axis. So a split is
held as plain numbers: for each device, the index of its shard.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

WORKING = "working"  # the label of the axis that a call scans or searches

Labels = tuple[Hashable | None, ...]  # an array's label for each of its axes


def along(axis: int, rank: int, label: Hashable | None = None) -> Labels:
    """Labels for `rank` axes: `label` for `axis`, and each batch axis's own index for the rest."""
    return tuple(label if k == axis % rank else k for k in range(rank))


def all_along(
    *arrays: Sequence[Any], axis: int = -1, label: Hashable | None = None, **_: Any
) -> list[Labels]:
    """The `label_axes` of a primitive whose operands and results all have the same batch axes."""
    return [along(axis, x.ndim, label) for x in itertools.chain(*arrays)]


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    devices: int
    # For the label of each sharded axis, an array whose entry d is the index of device d's shard.
    indices: Mapping[Hashable, np.ndarray]

    @classmethod
    def following(
        cls,
        devices: int,
        arrays: Sequence[Labels],
        proposals: Iterable[tuple[Hashable, np.ndarray]],
    ) -> "Split":
        """Takes each proposal for a label, unless it conflicts with one that came before.

        Two axes of an array can't be split over the same devices, since no device would hold the
        shards off the diagonal.
        """
        taken: dict[Hashable, np.ndarray] = {}
        for label, indices in proposals:
            if label in taken or not indices.any():
                continue
            beside = {other for labels in arrays if label in labels for other in labels}
            fits = _is_independent(indices, [taken[k] for k in taken if k in beside])
            # Also require that the scanned axis is split independently of all other axes, since the
            # devices that communicate along that axis must hold the same batch shards.
            others = taken | {label: indices}
            working = others.pop(WORKING, np.zeros_like(indices))
            if fits and _is_independent(working, list(others.values())):
                taken[label] = indices
        return cls(devices, taken)

    def indices_of(self, label: Hashable | None) -> np.ndarray:
        return self.indices.get(label, np.zeros(self.devices, int))

    def count(self, label: Hashable | None) -> int:
        return int(self.indices_of(label).max()) + 1

    def device_grid(self, labels: Labels) -> np.ndarray:
        """Device numbers indexed by (shard along each labelled axis, replica)."""
        in_order = np.lexsort([np.arange(self.devices), *map(self.indices_of, reversed(labels))])
        return in_order.reshape(*map(self.count, labels), -1)

    def groups(self, label: Hashable) -> np.ndarray:
        """Rows of devices that differ only in their shard along `label`, in the shards' order."""
        others = [self.indices[k] for k in self.indices if k != label]
        in_order = np.lexsort([np.arange(self.devices), *others, self.indices[label]])
        return in_order.reshape(self.count(label), -1).T


def _is_independent(indices: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    """Whether devices that agree in all the `others` hold each of these shards equally often."""
    _, kinds = np.unique([np.zeros_like(indices), *others], axis=1, return_inverse=True)
    holders = np.zeros((kinds.max() + 1, indices.max() + 1), int)
    np.add.at(holders, (kinds, indices), 1)
    return bool((holders == holders[:, :1]).all())
