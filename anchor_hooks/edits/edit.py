"""Edits: what every operator can do, how they compose, and their files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.geometry import States, dot, widened
from anchor_adapters.hf.named_hooks import NamedHook
from anchor_adapters.inputs import Array, Lines
from anchor_adapters.io.container import Format, target_for
from anchor_adapters.io.files import PathLike, write_atomically
from anchor_adapters.io.values import Storable, encode
from anchor_adapters.points import Point
from anchor_adapters.positions import Selection
from anchor_hooks.edits import attaching
from anchor_hooks.edits.conditions import Condition, Reading
from anchor_hooks.edits.control_vectors import ControlVectors, write_control_vectors
from anchor_hooks.edits.placement import Indices, Placed, Subspaces
from anchor_hooks.edits.plan import Plan, Site
from anchor_hooks.subspaces.subspace import Subspace

EDIT_FORMAT = Format("edit", version=2)


class Edit(ABC):
    """An immutable change to a model's states. `a >> b` is `a` and then `b`.

    An edit acts on the whole residual stream until `at` says otherwise. On the nGPT it ends by making each state unit
    again; elsewhere, pass `keep_norm=True` to keep a state's length. A state that lies wholly in a removed subspace
    becomes zero, and its write is π/2.

    Edits are differentiable, and keep their precision under autocast. A direction or a setting may be a tensor that
    requires a gradient. When you learn a direction, build its subspace anew at each step.
    """

    @property
    @abstractmethod
    def steps(self) -> tuple[Operator, ...]:
        """The operators, in order."""

    @abstractmethod
    def at(
        self,
        slices: Indices | None = None,
        positions: Selection | None = None,
        *,
        point: str | None = None,
        layers: Indices | None = None,
        heads: Indices | None = None,
    ) -> Edit:
        """The same edit somewhere else. What is left out stays as it was, and a chain moves all its parts.

            ah.Project(sub).at(slices=[2, 3], positions="assistant")
            ah.Project(sub).at(point="mlp_out", layers=range(4, 8))

        | `point=` | the states | width |
        | --- | --- | --- |
        | `"z"` | each attention head's output | `d_head` |
        | `"attn_out"`, `"mlp_out"` | what the attention and the MLP add to the stream | `d_model` |
        | `"resid_mid"` | the stream between the two, for the MLP and all that follows | `d_model` |
        | `"post"` | the MLP's neurons | `d_mlp` |

        The first use of a point runs one small trial pass, which checks that each block adds up as the names say. A
        point is refused where it doesn't: `resid_mid` with parallel sublayers or norms after the sum, `post` in a
        mixture of experts, and `attn_out` or `mlp_out` where a block scales them (Granite) or adds the stream inside
        them (Bloom).

        Args:
            slices: Depths of the residual stream, as an integer, a list or a `slice`. Slice 0 is the embedding, and
                slice k follows layer k - 1.
            positions: Tokens. [`Positions`][anchor_hooks.Positions] lists the ways to pick them.
            point: A place inside the blocks. A fit's dict of subspaces brings its own.
            layers: With a point, the blocks. They count from 0.
            heads: At `"z"`, the attention heads.
        """

    def when(
        self,
        subspace: Subspaces,
        *,
        above: float | None = None,
        below: float | None = None,
        reads: Reading = "alignment",
    ) -> Edit:
        """The same edit, but only for the states that pass a test. Others are left exactly as they are.

            ah.Steer(refusal, 1, unit="gap").when(harm, above=0.2)

        Each state is tested where the edit acts, as it arrives at this edit. A second `when` must hold as well.

        Args:
            subspace: What to read: one subspace, or a dict of them as a fit gives.
            above: What the reading must exceed.
            below: What it must stay under.
            reads: The "alignment", or the "coefficient", which for an SAE feature is its activation.
        """
        steps = [
            replace(step, conditions=(*step.conditions, Condition(subspace, above, below, reads, steps_back=number)))
            for number, step in enumerate(self.steps)
        ]
        return steps[0] if len(steps) == 1 else Chain(tuple(steps))

    def __rshift__(self, other: Edit) -> Chain:
        return Chain(self.steps + other.steps) if isinstance(other, Edit) else NotImplemented

    def applied[AnyModel: Model](self, model: AnyModel) -> AbstractContextManager[AnyModel]:
        """A context in which the model runs edited. It follows padding and generation, and leaves no trace.

            with edit.applied(model):
                model.generate(prompts, max_new_tokens=20)

        It survives `reset_hooks`, and cleans up after any exception. Edits at one site, an enclosing `applied`'s
        included, make one write. A copy of the model that is made inside it is clean.

        In a KV-cache loop of your own, a one-token pass counts as generated and a longer one as more prompt. Where it
        isn't known how far generation will go, a position that was never reached raises when the block ends.

        | refused | instead |
        | --- | --- |
        | positions under a static KV cache, a 4-D mask or `guidance_scale` | edit every position |
        | positions under a recurrent state from outside any edit | the same |
        | positions from the prompt's end, when your loop feeds it in parts | fill the KV cache before `applied` |
        | `start_at_layer` past an edited slice | compute the earlier states inside `applied` too |
        | a `generate_stream`, or a generating thread, that outlives the block | consume it inside |
        | training with gradient checkpointing | turn it off |

        Args:
            model: Any model. Code from `torch.compile` runs uncompiled inside the block.
        """
        return attaching.applied(self.plan(model), model)

    def fwd_hooks(
        self, model: Model, attention_mask: Array | None = None, tokens: Lines | None = None
    ) -> list[NamedHook]:
        """Hooks for TransformerLens's `run_with_hooks` and `hooks`, for one forward pass.

        They read pads and tokens from the pass's ids, and raise if an edit by position meets a decoding step.

        Args:
            model: Any model.
            attention_mask: The pass's mask, if it hides more than the pads that the model's ids show.
            tokens: The pass's ids, if it starts from states and you select by token.
        """
        return attaching.ForwardHooks(self.plan(model), attention_mask, tokens).pairs()

    def plan(self, model: Model) -> Plan:
        """This edit, worked out for and checked against a `model`."""
        return Plan(self.steps, adapt(model))

    def save(self, path: PathLike) -> None:
        """Write the whole edit to one safetensors file, for `ah.load_edit`.

        A name that ends in .gguf gives a control vector for llama.cpp instead. That holds only `Steer`s of the stream,
        at every position, from slice 2 on. Its `direction.n` is slice n + 1, at a scale of 1.

        A `Patch` saves the states that it uses, and an `Apply` is refused.

        Args:
            path: A local file. It may replace an earlier file of its kind, and nothing else.
        """
        if str(path).lower().endswith(".gguf"):
            write_control_vectors(path, _summed([step.control_vectors() for step in self.steps]))
            return
        tensors: dict[str, Tensor] = {}
        document = {"steps": encode(self.steps, tensors)}
        write_atomically({target_for("edit", path): EDIT_FORMAT.pack(document, tensors)})


@dataclass(frozen=True, eq=False, repr=False)
class Operator(Placed, Edit, Storable):
    """One kind of change in one place.

    To add your own, subclass this or `SubspaceOperator` as a frozen dataclass, and write `move`. It then has `.at`,
    `>>`, `applied` and `save`, and a saved one loads wherever its class has been imported:

        @dataclass(frozen=True)
        class Scale(ah.Operator):
            factor: float

            def move(self, states, site):
                return self.factor * states

    Args:
        keep_norm: Whether to restore each state's length afterwards, as the nGPT's stream always does.
        conditions: What `when` has added.
    """

    keep_norm: bool = field(default=False, kw_only=True)
    conditions: tuple[Condition, ...] = field(default=(), kw_only=True, repr=False)

    tokenwise: ClassVar[bool] = False
    """Set this if a state's fate depends on that state alone. A sweep may then compute equal states once."""
    mixes_lines: ClassVar[bool] = False
    """Set this if a line's fate may depend on other lines. A sweep then doesn't split them into batches unasked."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.conditions, tuple) or not all(isinstance(each, Condition) for each in self.conditions):
            raise AnchorHooksError(f"Conditions come from edit.when, and {brief(self.conditions)} did not.")

    @abstractmethod
    def move(self, states: States, site: Site) -> States:
        """The new states, in any floating dtype. Only those of the selected tokens are kept.

        Args:
            states: The states at one point, `[line, column, width]`, or at `"z"` those of one head. Don't change
                them in place.
            site: Where they are.
        """

    @property
    def steps(self) -> tuple[Operator, ...]:
        return (self,)

    def resolve(self, adapter: Adapter) -> Mapping[Point, Subspace | None]:
        """The points that this acts on in the model of `adapter`, each with its subspace if it has one."""
        return dict.fromkeys(self.points(adapter))

    def act(self, states: States, site: Site) -> States:
        """`move` the `states` at a `site`, then restore their lengths, their dtype and the unselected tokens."""
        moved = self._checked(self.move(states, site), states)
        if site.on_sphere or self.keep_norm:
            moved = _rescaled(widened(moved), widened(states), site.on_sphere)
        if moved.dtype != states.dtype:
            moved = moved.to(states.dtype)
        if site.selected is None:
            return moved
        return torch.where(site.selected.to(states.device)[..., None], moved, states)

    def control_vectors(self) -> ControlVectors:
        """What this adds at each slice, if that is all that it does."""
        raise AnchorHooksError(f"A control vector only adds, so it can't hold a {type(self).__name__}. Save a Steer.")

    def __repr__(self) -> str:
        return ".".join([super().__repr__(), *map(repr, self.conditions)])

    def _checked(self, moved: object, states: Tensor) -> Tensor:
        if not isinstance(moved, Tensor) or moved.shape != states.shape:
            found = f"shape {list(moved.shape)}" if isinstance(moved, Tensor) else brief(moved)
            raise AnchorHooksError(f"{self!r} must return states of shape {list(states.shape)}, not {found}.")
        return moved


@dataclass(frozen=True, eq=False, repr=False)
class Chain(Edit):
    """Operators one after another."""

    parts: tuple[Operator, ...]

    @property
    def steps(self) -> tuple[Operator, ...]:
        return self.parts

    def at(
        self,
        slices: Indices | None = None,
        positions: Selection | None = None,
        *,
        point: str | None = None,
        layers: Indices | None = None,
        heads: Indices | None = None,
    ) -> Chain:
        return Chain(tuple(part.at(slices, positions, point=point, layers=layers, heads=heads) for part in self.parts))

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.parts))


def as_edit(edit: object) -> Edit:
    """`edit`, checked. None is the edit that does nothing."""
    if edit is not None and not isinstance(edit, Edit):
        raise AnchorHooksError(f"Expected an edit such as ah.Project(subspace), not {brief(edit)}.")
    return Chain(()) if edit is None else edit


def _summed(parts: list[ControlVectors]) -> ControlVectors:
    total: dict[int, Tensor] = {}
    for index, vector in (item for part in parts for item in part.items()):
        if len(vector) != len(next(iter(total.values()), vector)):
            raise AnchorHooksError("This edit's directions differ in width, so they can't be for one model.")
        total[index] = vector.cpu() + total.get(index, 0)
    if not total:
        raise AnchorHooksError("This edit adds nothing at any slice, so there is no control vector to save.")
    return total


def _rescaled(moved: States, states: States, to_unit: bool) -> States:
    before, after = dot(states, states), dot(moved, moved)
    target = before
    if to_unit:
        # A state that didn't move, or that is unit to within rounding, is scaled by exactly 1.
        target = torch.where((after == before) | ((after - 1).abs() < 1e-6), after.detach(), 1.0)
    survives = after > 1e-12 * before  # below this only rounding is left, and it points anywhere
    ratio = torch.where(survives, target, 1.0) / torch.where(survives, after, 1.0)
    return moved * (ratio.sqrt() * survives)[..., None]
