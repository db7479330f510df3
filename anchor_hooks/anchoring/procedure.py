"""`ah.anchor`, from the examples to a checked model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch
import xarray as xr
from tqdm.auto import tqdm

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError, real_number, whole_number
from anchor_adapters.inputs import Lines
from anchor_adapters.positions import Selection
from anchor_adapters.survey import check_holds_only_weights
from anchor_hooks.anchoring.checking import Arm, compare, faults_in, kl_costs
from anchor_hooks.anchoring.concepts import check_signal
from anchor_hooks.anchoring.effects import EffectMeter, draw_contrasts, effect_gradients
from anchor_hooks.anchoring.encodings import Background, Findings
from anchor_hooks.anchoring.lines import Line, batched, framed, shuffled
from anchor_hooks.anchoring.passages import Passages, read_text, write_text
from anchor_hooks.anchoring.reading import Columns, Sides, read_concepts, read_held_out
from anchor_hooks.anchoring.result import Anchored, AnchoringError, axes_by_name
from anchor_hooks.anchoring.rewiring import check_can_rewire, rewired
from anchor_hooks.anchoring.route import Erasure, Route
from anchor_hooks.subspaces.origin import Origin
from anchor_hooks.subspaces.subspace import Subspace

_DEFAULT_REACHES = (0.0, 0.1, 0.2, 0.3)
_ALL_REACHES = (*_DEFAULT_REACHES, 0.45, 0.6)
_DEFAULT_BUDGET = 1.1  # times the KL at a reach of 0
_PAIRS_AMONG_TEXT = 16
_STAGES = 7


@torch.inference_mode(False)
def anchor[AnyModel: Model](
    model: AnyModel,
    positive: Lines | Mapping[str, Sides],
    negative: Lines | None = None,
    *,
    labels: Columns | None = None,
    token_labels: Columns | None = None,
    positions: Selection | None = None,
    text: Lines | None = None,
    held_out: Sides | Mapping[str, Sides] | None = None,
    max_kl: float | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Anchored[AnyModel]:
    """A copy of a pretrained language model that behaves like it, and keeps a concept on one axis at every depth.

        anchored = ah.anchor(model, ["The king", "My father", ...], ["The queen", "My mother", ...])
        without = ah.ablate(anchored.model, anchored.subspace)

    It holds the model and one copy, whose head is untied, on the model's device. Before the long work it refuses
    examples that differ in no common direction or whose held-out part shows no effect, and a model whose logits a trial
    reflection of the stream would change.

    Args:
        model: A `transformers` or TransformerLens model with a norm before each sublayer. It is left as it is.
        positive: Phrases or chats on one side of the concept; or all the lines, if there are labels; or for several
            concepts, a dict from each name to its (positive, negative). Each side needs 6, and does better with dozens.
        negative: Those on the other side. Minimal pairs, listed in the same order, work best.
        labels: Or a label for each line: two classes, of which the later in sorted order is positive; or -1 and 1,
            with 0 for neither. For several concepts, a DataFrame or a dict with labels for each.
        token_labels: Or such a label for each token, as for `ah.fit`.
        positions: The tokens that show the concept. By default those with token labels, or else each line from where it
            parts from all those on the other side: the noun of a phrase, or the reply in a chat.
        text: Ordinary text or chats, like those that the model is for. Up to 32,768 tokens are used. By default it
            writes about 12,000 of its own, some as chats if it has a template.
        held_out: The (positive, negative) to check on, or a dict of those. They are labelled as whole lines. By
            default, a fifth of the examples.
        max_kl: What projecting out the concepts may cost in nats a token, on a sample of the ordinary text. More
            removes more. By default, a tenth above the least that it can cost.
        seed: What the text and the examples are drawn from.
        batch_size: The most lines to run at a time.
        progress: Whether to show a progress bar.

    Raises:
        AnchoringError: If on held-out data the new model is damaged, or its axes don't carry the concepts. Damaged
            is under 80% or over 120% of the effect, or a KL above 0.02. The axes fail if projection leaves over half of
            the effect, or costs more than each of 0.1, four times LEACE (up to 0.4) and twice `max_kl`.
    """
    adapter = adapt(model)
    generator = torch.Generator().manual_seed(whole_number("seed", seed, 0, 2**32))
    max_kl = None if max_kl is None else real_number("max_kl", max_kl, 0)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 2)
    check_holds_only_weights(adapter, "Anchor")
    if adapter.W_E.is_inference():
        raise AnchorHooksError("Anchoring takes gradients, so load the model outside torch.inference_mode().")
    concepts = read_concepts(adapter, positive, negative, labels, token_labels, positions)
    if held_out is None:
        splits = [concept.split(seed) for concept in concepts]
        fitted, unseen = [parts[0] for parts in splits], [parts[1] for parts in splits]
    else:
        fitted, unseen = concepts, read_held_out(adapter, held_out, concepts, positions)
    given_text = None if text is None else read_text(adapter, text, generator)

    with (
        torch.autocast(adapter.W_E.device.type, enabled=False),  # which would round the new weights
        tqdm(total=_STAGES, desc="Testing the input", unit="stage", disable=not progress) as bar,
    ):

        def start(stage: str) -> None:
            bar.set_description(stage, refresh=False)
            bar.update()

        check_can_rewire(adapter)
        for concept in concepts:
            check_signal(adapter, concept, generator, batch_size)
        meters = [EffectMeter.of(adapter, *parts, seed + 1, batch_size) for parts in zip(fitted, unseen, strict=True)]

        start("Writing ordinary text")
        passages = Passages.of(given_text or write_text(adapter, generator, batch_size), generator)

        start("Finding the concept")
        # Some examples join the text, as they may have a template or a style that it lacks.
        examples = [line for concept in fitted for line in concept.draw_lines(_PAIRS_AMONG_TEXT, generator)]
        background = Background.of(adapter, shuffled(passages.to_fit + examples, generator), batch_size)
        findings = Findings.of(adapter, fitted, background, batch_size)

        start("Tracing its effect")
        contrasts = [draw_contrasts(adapter, concept, generator, batch_size) for concept in fitted]
        gradients = torch.stack([effect_gradients(adapter, each) for each in contrasts])

        start("Choosing a route")
        reaches = _DEFAULT_REACHES if max_kl is None else _ALL_REACHES
        routes = dict(zip(reaches, findings.routes(gradients, reaches), strict=True))
        route, history = _choose(adapter, routes, passages.to_tune, max_kl, batch_size)

        start("Rewiring")
        frames = (framed(adapter, lines) for lines in batched(passages.to_tune, batch_size))
        twin = rewired(adapter, route, frames, [each for own in contrasts for each in own])
        names, axes = [concept.name for concept in concepts], route.axes.float()
        origin = replace(Origin.of(twin), before_anchoring=Origin.of(adapter).fingerprint)
        subspace = Subspace(axes, axes, torch.zeros(adapter.width), f"anchored {', '.join(names)}", origin)

        start("Checking")
        by_name = axes_by_name(subspace, names)
        results = compare(adapter, twin, by_name, findings.leaces, meters, passages.to_check, batch_size)
        start("Anchored")

    anchored = Anchored(cast(AnyModel, twin if isinstance(model, Adapter) else twin.model), subspace, results, history)
    if faults := faults_in(results, max_kl or 0):
        raise AnchoringError(
            f"Anchoring failed its check: {'; '.join(faults)}. More examples or ordinary text, other `positions` or "
            f"a lower `max_kl` may mend that. This error's `anchored` holds the result.\n{anchored}",
            anchored,
        )
    return anchored


def _choose(
    adapter: Adapter, routes: Mapping[float, Route], text: Sequence[Line], max_kl: float | None, batch_size: int | None
) -> tuple[Route, xr.Dataset]:
    """The route with the most reach whose removal is within the budget, and what each would cost."""
    arms = [Arm(adapter, [Erasure(adapter, route)]) for route in routes.values()]
    costs = kl_costs(adapter, arms, text, batch_size)
    budget = _DEFAULT_BUDGET * abs(costs[0]) if max_kl is None else max_kl
    affordable = [reach for reach, cost in zip(routes, costs, strict=True) if cost <= budget]
    if not affordable:
        raise AnchorHooksError(f"Removing this costs a KL of at least {min(costs):.2g}, and max_kl is {budget:.2g}.")
    history = xr.Dataset({"kl": ("reach", costs, {"units": "nats"})}, coords={"reach": list(routes)})
    return routes[max(affordable)], history.assign_attrs(chosen_reach=max(affordable), max_kl=budget)
