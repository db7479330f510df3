"""Which lines must stay on one side of a split."""

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array, as_python
from anchor_hooks.subspaces.labels import parse_labels


def line_groups(frame: Frame, groups: Array | None = None) -> Int[np.ndarray, " line"]:
    """A number for each line, from 0, that it shares with its own repeats and with the rest of its group."""
    count = len(frame.real)
    keys = [frame.by_position(frame.ids, -1).cpu().numpy()]
    if groups is not None:
        values, is_given = parse_labels(as_python(groups))
        if values.shape != (count,) or not is_given.all():
            raise AnchorHooksError(f"groups needs one label for each of the {count} lines, and none may be missing.")
        keys.append(values)
    firsts = [_first_alike(key) for key in keys]
    links = coo_array(
        (np.ones(count * len(keys)), (np.tile(np.arange(count), len(keys)), np.concatenate(firsts))), (count,) * 2
    )
    return connected_components(links, directed=False)[1]


def _first_alike(keys: np.ndarray) -> Int[np.ndarray, " line"]:
    """For each line, the first that has the same key."""
    _, first, kind = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return first[kind.ravel()]
