"""The change of basis that puts concepts on axes.

A state `x` holds an amount `c = dual · x` of a concept, along the concept's `old` direction. Taking that out leaves
`x - c * old`, which is orthogonal to the dual. So the dual's own direction is free, and can carry `c` as the axis:

    routed(x) = x - c * old + c * axis

Nothing is lost, and projecting the axis out of a routed state leaves just `x - c * old`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.frame import Frame
from anchor_adapters.geometry import States, linear, widened
from anchor_adapters.packing import EditStates
from anchor_adapters.points import Point
from anchor_adapters.scope import Editor

Vectors = Float[Tensor, "concept d_model"]
Amounts = Float[Tensor, "*sites concept"]


class Encoding(NamedTuple):
    """Where a model keeps some concepts: a unit direction for each, and a dual that reads how much of it there is."""

    old: Vectors
    dual: Vectors

    def split(self, states: States) -> tuple[States, Amounts]:
        """The states without the concepts, and how much they held of each."""
        amounts = linear(states, self.dual.to(states))
        return states - linear(amounts, self.old.T.to(states)), amounts


@dataclass(frozen=True)
class Route:
    """From a model's own encodings of some concepts to an axis for each.

    Attributes:
        stream: The encoding that all depths share.
        embedding: The embeddings keep a concept in another direction. That goes to the same axis, at little cost,
            since the first block writes far more than the embeddings do.
        axes: Orthonormal rows.
    """

    stream: Encoding
    embedding: Encoding
    axes: Vectors

    @staticmethod
    def of(stream: Encoding, embedding: Encoding) -> Route:
        """The route to the orthonormal axes that are nearest to the stream's duals."""
        left, _, right = torch.linalg.svd(torch.nn.functional.normalize(stream.dual, dim=1), full_matrices=False)
        return Route(stream, embedding, left @ right)

    def split(self, written: States, is_embedding: bool) -> tuple[States, Amounts]:
        """What a writer adds to the stream, without the concepts; and how much it held of each."""
        if not is_embedding:
            return self.stream.split(written)
        rest, first_amounts = self.embedding.split(written)
        rest, further_amounts = self.stream.split(rest)
        return rest, first_amounts + further_amounts

    def routed(self, written: States, is_embedding: bool) -> States:
        """What a writer adds to the stream once the concepts are on their axes."""
        rest, amounts = self.split(written, is_embedding)
        return rest + linear(amounts, self.axes.T.to(rest))

    def routed_stream(self, states: States, embedded: States) -> States:
        """The same for a whole stream, which started out as `embedded`."""
        return self.routed(embedded, is_embedding=True) + self.routed(states - embedded, is_embedding=False)


class Erasure(Editor):
    """Tries a route without rewiring: it does to the original what projecting out the axes does to the copy."""

    def __init__(self, adapter: Adapter, route: Route) -> None:
        self.points, self.route = adapter.stream, route

    def for_pass(self, frame: Frame) -> EditStates:
        def erase(point: Point, states: Tensor) -> Tensor:
            return self.route.split(widened(states), is_embedding=point.depth == 0)[0].to(states.dtype)

        return erase
