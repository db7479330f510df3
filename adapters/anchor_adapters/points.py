"""The places in a model that can be read and edited, in TransformerLens's words and numbering."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

from torch import Tensor, nn

from anchor_adapters.errors import AnchorHooksError, brief, did_you_mean

STREAM = "resid"
INSIDE_A_BLOCK = {
    "z": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "post": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
}
EMBEDDINGS = ("embed", "pos_embed")


class Point(NamedTuple):
    """One place that has a state for each token.

    Attributes:
        name: `"resid"` for the residual stream, or a point inside a block such as `"mlp_out"`.
        depth: The slice on the stream, and otherwise the layer. Slice 0 is the embedding, and slice k follows layer
            k - 1.
        head: At `"z"`, the attention head. None stands for all of a layer's.
    """

    name: str
    depth: int
    head: int | None = None

    @property
    def whole(self) -> Point:
        """The point at which a hook sits, which all the heads of a layer share."""
        return self if self.head is None else Point(self.name, self.depth)

    @property
    def key(self) -> int | tuple[int, int]:
        """How a fit lists this point: by slice, by layer, or by (layer, head)."""
        return self.depth if self.head is None else (self.depth, self.head)

    @property
    def hook_name(self) -> str:
        """TransformerLens's name for this point."""
        if self.name in EMBEDDINGS:
            return f"hook_{self.name}"
        if self.name != STREAM:
            return f"blocks.{self.depth}.{INSIDE_A_BLOCK[self.name]}"
        return f"blocks.{self.depth - 1}.hook_resid_post" if self.depth else "blocks.0.hook_resid_pre"

    def hook_names(self, layers: int) -> list[str]:
        """All its names in a model of so many `layers`. A slice is also the next block's `resid_pre`."""
        enters_a_block = self.name == STREAM and 0 < self.depth < layers
        return [self.hook_name, f"blocks.{self.depth}.hook_resid_pre"] if enters_a_block else [self.hook_name]

    def __str__(self) -> str:
        if self.name == STREAM:
            return f"slice {self.depth}"
        head = "" if self.head is None else f", head {self.head}"
        return f"{self.name} in layer {self.depth}{head}"


def point_name(given: object) -> str:
    """The name that a `point=` argument means. None is the residual stream."""
    if given is None or given == STREAM:
        return STREAM
    if isinstance(given, str) and given in INSIDE_A_BLOCK:
        return given
    if given in ("resid_pre", "resid_post"):
        raise AnchorHooksError(f"{given} is the residual stream, so use slices=. Slice k is layer k's resid_pre.")
    raise AnchorHooksError(
        f"There is no point {brief(given)}. The points in a block are {', '.join(INSIDE_A_BLOCK)}."
        + did_you_mean(str(given), INSIDE_A_BLOCK)
    )


def dims_at(name: str) -> tuple[str, ...]:
    """The dimensions by which results at a point are labelled."""
    return {STREAM: ("slice",), "z": ("layer", "head")}.get(name, ("layer",))


@dataclass(frozen=True)
class Tap:
    """Where a point's states pass through a model.

    Attributes:
        module: The module that takes or gives them, alone or first among several values.
        side: Whether they are its `"input"` or its `"output"`.
        in_place: Whether the module's caller goes on using the same tensor, so that an edit must overwrite it.
    """

    module: nn.Module
    side: Literal["input", "output"] = "output"
    in_place: bool = False

    def read(self, hook_arguments: tuple[tuple[object, ...], object]) -> Tensor:
        """The states in a PyTorch hook's last arguments: `(args, kwargs)` before a module, `(args, output)` after."""
        args, rest = hook_arguments
        states = rest if self.side == "output" else args or cast(dict[str, object], rest).get("hidden_states")
        states = states[0] if isinstance(states, (tuple, list)) else states
        if not isinstance(states, Tensor):
            raise AnchorHooksError(f"The {self.side} of {type(self.module).__name__} doesn't start with a tensor.")
        return states

    def replaced(self, hook_arguments: tuple[tuple[object, ...], object], states: Tensor) -> object:
        """What that hook returns, for the model to go on with `states`."""
        args, rest = hook_arguments
        if self.side == "output":
            return type(rest)([states, *rest[1:]]) if isinstance(rest, (tuple, list)) else states
        if args:
            return (states, *args[1:]), rest
        return args, cast(dict[str, object], rest) | {"hidden_states": states}
