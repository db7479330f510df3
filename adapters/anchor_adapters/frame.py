"""What a batch is: its ids, its real tokens, where its prompts end, and the assistant's turns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.tokenization import Tokenization

Mask = Bool[Tensor, "line column"]


@dataclass(frozen=True, eq=False)
class Frame:
    """The tokens of a pass, with all that came before them under a KV cache.

    A *column* is an index into the padded batch. A *position* is an index among one line's real tokens.

    Attributes:
        real: Which tokens are not pads.
        tokens: Their ids, unless the pass was given only states.
        tokenization: How the model reads text.
        prompt_columns: How wide the prompts are, if generation may have gone past them.
        prompt_ends: Each prompt's length, if that doesn't follow from `prompt_columns`.
        start: The first column that this pass computes.
        stop: The column before which it stops, if it leaves some out.
        first_layer: The layer at which it starts.
        to_come: How many more tokens later passes may add to each line.
        is_generated: Whether the pass is a step of a `generate` call.
        copies: How many lines generation has made of each prompt, for beams or samples.
        is_beam_search: Whether those lines change places between steps.
        has_drafts: Whether generation may take back some of these tokens.
        fillers: The ids with which generation fills out a line that has ended.
        blind_spot: Why positions can't be placed in this pass, if they can't.
        part_of: For one batch of a larger input, which of its lines these are, and how many it has.
    """

    real: Mask
    tokens: Int[Tensor, "line column"] | None
    tokenization: Tokenization
    prompt_columns: int | None = None
    prompt_ends: Int[Tensor, " line"] | None = None
    start: int = 0
    stop: int | None = None
    first_layer: int = 0
    to_come: float = 0
    is_generated: bool = False
    copies: int = 1
    is_beam_search: bool = False
    has_drafts: bool = False
    fillers: tuple[int, ...] = ()
    blind_spot: str | None = None
    part_of: tuple[slice, int] | None = None

    @staticmethod
    def unpadded(states: Shaped[Tensor, "line column ..."], tokenization: Tokenization) -> Frame:
        """The frame of states of which nothing is known, but that all are real."""
        return Frame(torch.ones(states.shape[:2], dtype=torch.bool, device=states.device), None, tokenization)

    @staticmethod
    def of_bare_ids(tokens: Int[Tensor, "line column"], tokenization: Tokenization) -> Frame:
        """The frame of ids that come without a mask, by the model's own convention for pads."""
        real = tokenization.real_tokens(tokens)
        if real is not None:
            return Frame(real, tokens, tokenization)
        doubt = (
            f"it has the pad token ({tokenization.pad}) at the edge of a line, and no attention_mask to tell pads by"
        )
        return Frame(torch.ones_like(tokens, dtype=torch.bool), tokens, tokenization, blind_spot=doubt)

    @staticmethod
    def of_shown_ids(tokens: Int[Tensor, "line column"], tokenization: Tokenization) -> Frame:
        """The same for ids that were recovered from an activation, with -1 for any that is only known to be no pad."""
        frame = Frame.of_bare_ids(tokens, tokenization)
        return frame if (tokens >= 0).all() else replace(frame, tokens=None)

    @property
    def ids(self) -> Int[Tensor, "line column"]:
        """`tokens`, for what can't do without them."""
        if self.tokens is None:
            raise AnchorHooksError("This needs the token ids, which the pass doesn't show. Run the model on ids.")
        return self.tokens

    @property
    def window(self) -> slice:
        """The columns that this pass computes."""
        return slice(self.start, self.stop)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """How many lines and columns this pass computes."""
        lines, columns = self.real.shape
        return lines, min(self.stop or columns, columns) - self.start

    @cached_property
    def position(self) -> Int[Tensor, "line column"]:
        """Each token's position. A pad has that of the real token before it."""
        return self.real.cumsum(1) - 1

    @cached_property
    def lengths(self) -> Int[Tensor, " line"]:
        """How many real tokens each line has."""
        return self.real.sum(1)

    @cached_property
    def prompt_lengths(self) -> Int[Tensor, " line"]:
        """How many real tokens each line's prompt has."""
        if self.prompt_ends is not None:
            return self.prompt_ends
        still_to_read = max((self.prompt_columns or 0) - self.real.shape[1], 0)  # a prompt may come in chunks
        return self.real[:, : self.prompt_columns].sum(1) + still_to_read

    @cached_property
    def is_padded(self) -> bool:
        """Whether there is any pad."""
        return not self.real.all()

    @cached_property
    def has_generated(self) -> bool:
        """Whether the model is continuing these prompts, or has done so."""
        return self.is_generated or bool((self.lengths > self.prompt_lengths).any())

    @cached_property
    def assistant(self) -> Mask:
        """The assistant's turns in the lines that are chats."""
        by_position = torch.zeros(self.real.shape, dtype=torch.bool)
        for line, (ids, real) in enumerate(zip(self.ids.cpu(), self.real.cpu(), strict=True)):
            for turn in self.tokenization.assistant_turns(ids[real].tolist()):
                by_position[line, turn.start : turn.stop] = True
        return by_position.to(self.real.device).gather(1, self.position.clamp_min(0)) & self.real

    @cached_property
    def roles(self) -> Int[Tensor, "line column"]:
        """Each token's role in the model's line layout, counted from the landmark before it."""
        layout = self.tokenization.layout
        assert layout is not None
        if self.tokens is None:
            return self.position % len(layout.roles)
        role = torch.full_like(self.position, -1)
        for token, number in layout.landmarks.items():
            role[(self.tokens == token) & self.real] = number
        is_landmark = role >= 0
        phase = torch.where(is_landmark, role - self.position, 0)
        latest = (is_landmark * torch.arange(role.shape[1], device=role.device)).cummax(1).values
        # A prompt may start in the middle of a line, so tokens before the first landmark count back from it.
        first = is_landmark[:, : self.prompt_columns].int().argmax(1, keepdim=True)
        return (self.position + phase.gather(1, latest.maximum(first))) % len(layout.roles)

    @property
    def lines(self) -> slice:
        """Which lines of the whole input this batch is."""
        return self.part_of[0] if self.part_of else slice(None)

    @property
    def total_lines(self) -> int:
        """How many lines the whole input has."""
        return self.part_of[1] if self.part_of else len(self.real) // self.copies

    def for_each_line(self, values: Shaped[Tensor, "input_line ..."]) -> Shaped[Tensor, "line ..."]:
        """This batch's share of `values`, which has a row for each line of the whole input, or one for all."""
        rows = values.expand(self.total_lines, *values.shape[1:])[self.lines]
        return rows if self.copies == 1 else rows.repeat_interleave(self.copies, 0)

    def to(self, device: torch.device) -> Frame:
        """The same frame on a `device`."""
        tokens, ends = (None if each is None else each.to(device) for each in (self.tokens, self.prompt_ends))
        return replace(self, real=self.real.to(device), tokens=tokens, prompt_ends=ends)

    def batch(self, lines: slice) -> Frame:
        """The frame of some of these lines."""
        return replace(self.select(lines), part_of=(lines, len(self.real)))

    def select(self, lines: slice | Int[Tensor, " chosen"]) -> Frame:
        """Some of these lines, as an input of their own."""
        tokens, ends = (None if each is None else each[lines] for each in (self.tokens, self.prompt_ends))
        return replace(self, real=self.real[lines], tokens=tokens, prompt_ends=ends, copies=1, part_of=None)

    def by_position(
        self, values: Shaped[Tensor, "line column ..."], fill: float
    ) -> Shaped[Tensor, "line position ..."]:
        """Move each line's real tokens to the front, and put `fill` past its end."""
        real = self.real[:, : values.shape[1]].to(values.device)
        if real.all():
            return values
        lengths = real.sum(1, keepdim=True)
        present = torch.arange(int(lengths.max()), device=values.device) < lengths
        aligned = values.new_full((*present.shape, *values.shape[2:]), fill)
        aligned[present] = values[real]
        return aligned

    def check_readable(self) -> None:
        """Refuse a batch in which it isn't known where the tokens stand."""
        if self.blind_spot:
            raise AnchorHooksError(f"Can't tell where the tokens of this batch stand: {self.blind_spot}.")


def states_of(states: Shaped[Tensor, "line column ..."], chosen: Sequence[Tensor]) -> Shaped[Tensor, "chosen ..."]:
    """`states[chosen]`. A later layer's states may be on another device than the frame that chose them."""
    return states[tuple(index.to(states.device) for index in chosen)]


def trailing_run(mask: Mask) -> Mask:
    """The true values with which each line of a mask ends."""
    return (~mask).flip(1).cumsum(1).flip(1) == 0
