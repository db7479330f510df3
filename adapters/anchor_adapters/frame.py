"""What a hook can't see for itself: which tokens of a forward pass are real, and where each one stands."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor


@dataclass(frozen=True)
class LineLayout:
    """The roles in a fixed-length line, and the ids of the tokens that always play one of them."""

    roles: tuple[str, ...]
    landmarks: Mapping[int, int]

    def role_numbers(self, frame: "Frame") -> Int[Tensor, "line column"]:
        """Each token's role, counted from the landmark before it, so a prompt may start in the middle of a line."""
        period = len(self.roles)
        if frame.tokens is None:
            return frame.position % period
        role = torch.full_like(frame.position, -1)
        for token, number in self.landmarks.items():
            role[(frame.tokens == token) & frame.real] = number
        is_landmark = role >= 0
        phase = torch.where(is_landmark, role - frame.position, 0)
        latest = (is_landmark * torch.arange(role.shape[1], device=role.device)).cummax(1).values
        first = is_landmark[:, : frame.prompt_columns].int().argmax(1, keepdim=True)
        return (frame.position + phase.gather(1, latest.maximum(first))) % period


@dataclass(frozen=True, eq=False)
class Frame:
    """The tokens of a pass, with all that came before them under a KV cache.

    A *column* is an index into the padded batch. A *position* is an index among one line's real tokens.
    """

    real: Bool[Tensor, "line column"]
    tokens: Int[Tensor, "line column"] | None = None
    prompt_columns: int | None = None
    """Where the prompt ends, if generation has gone past it."""
    start: int = 0
    """The first column that this pass computes."""
    to_come: float = 0
    """How many more tokens later passes may add to each line."""
    blind_spot: str | None = None
    """Why positions can't be placed in this pass, if they can't."""
    beam_search: bool = False
    part_of: tuple[slice, int] | None = None
    """For one batch of a larger input: which of its lines these are, and how many it has."""

    @staticmethod
    def unpadded(states: Shaped[Tensor, "line column ..."]) -> "Frame":
        return Frame(torch.ones(states.shape[:2], dtype=torch.bool, device=states.device))

    @cached_property
    def position(self) -> Int[Tensor, "line column"]:
        return self.real.cumsum(1) - 1

    @cached_property
    def lengths(self) -> Int[Tensor, " line"]:
        return self.real.sum(1)

    @cached_property
    def prompt_lengths(self) -> Int[Tensor, " line"]:
        still_to_read = max((self.prompt_columns or 0) - self.real.shape[1], 0)  # a prompt may come in chunks
        return self.real[:, : self.prompt_columns].sum(1) + still_to_read

    @cached_property
    def is_padded(self) -> bool:
        return not self.real[:, self.start :].all()

    @property
    def lines(self) -> slice:
        return self.part_of[0] if self.part_of else slice(None)

    @property
    def total_lines(self) -> int:
        return self.part_of[1] if self.part_of else len(self.real)

    def batch(self, lines: slice) -> "Frame":
        tokens = None if self.tokens is None else self.tokens[lines]
        return replace(self, real=self.real[lines], tokens=tokens, part_of=(lines, len(self.real)))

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
