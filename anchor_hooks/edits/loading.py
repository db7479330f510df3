"""Opening saved edits."""

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.io.files import Location, PathLike, reading
from anchor_adapters.io.values import decode
from anchor_hooks.edits.control_vectors import is_gguf, read_control_vectors
from anchor_hooks.edits.edit import EDIT_FORMAT, Chain, Edit, Operator
from anchor_hooks.edits.steering import Steer


def load_edit(path: PathLike) -> Edit:
    """Open an edit written by `edit.save`, or any llama.cpp control vector, which gives a `Steer` at a scale of 1.

    If it holds an operator or a selector of your own, import that first.

    Args:
        path: A file, as a path or an fsspec URL.
    """
    location = Location.of(path)
    with reading(location), location.on_disk() as file:
        if is_gguf(file):
            return Steer.adding(read_control_vectors(file))
        document, tensors = EDIT_FORMAT.read(file)
        steps = decode(document["steps"], tensors)
        if not isinstance(steps, tuple) or not steps or not all(isinstance(step, Operator) for step in steps):
            raise AnchorHooksError("it lists no operators.")
        return steps[0] if len(steps) == 1 else Chain(steps)
