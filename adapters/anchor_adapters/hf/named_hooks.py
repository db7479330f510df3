"""TransformerLens's `(name, hook)` pairs, on a model that has no hook points of its own."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace

from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame
from anchor_adapters.packing import EditStates
from anchor_adapters.points import EMBEDDINGS, INSIDE_A_BLOCK, Point
from anchor_adapters.scope import Editor
from anchor_adapters.survey import width_at

NamedHook = tuple[str, Callable[..., Tensor | None]]


class NamedHooks(Editor):
    """Hooks that are called as `hook(states, hook=...)`, and may return new states."""

    def __init__(self, adapter: Adapter, hooks: Iterable[NamedHook]) -> None:
        layers = range(len(adapter.blocks))
        inner = [Point(name, layer) for layer in layers for name in INSIDE_A_BLOCK]
        points = *adapter.stream, *inner, *(Point(name, 0) for name in EMBEDDINGS)
        by_name = {name: point for point in points for name in point.hook_names(len(layers))}
        self.hooks: dict[Point, list[NamedHook]] = {}
        for name, hook in hooks:
            if name not in by_name:
                raise AnchorHooksError(f"{adapter.name} has no hook point {brief(name)}.")
            width_at(adapter, by_name[name])
            self.hooks.setdefault(by_name[name], []).append((name, hook))
        self.points = self.hooks.keys()

    def for_pass(self, frame: Frame) -> EditStates:
        def edit(point: Point, states: Tensor) -> Tensor:
            for name, hook in self.hooks.get(point, ()):
                states = states.clone()  # a hook may work in place
                changed = hook(states, hook=SimpleNamespace(name=name, frame=frame))
                states = states if changed is None else changed
            return states

        return edit
