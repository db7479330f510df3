"""Prompts, made ready to be continued and to be shown."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array, Lines, as_python, is_text
from anchor_adapters.scope import open_editors
from anchor_hooks.edits.plan import Plan


def prompts_to_continue(
    adapter: Adapter, prompts: Lines, mask: Array | None, steps: int, plans: Sequence[Plan]
) -> Frame:
    """The prompts padded on the left, once it is known that `steps` more tokens fit and that every plan applies."""
    frame = adapter.frame(prompts, mask, padding_side="left")
    if (longest := int(frame.lengths.max())) + steps > adapter.n_ctx:
        raise AnchorHooksError(
            f"A prompt has {longest} tokens, and this model takes {adapter.n_ctx}, so {steps} more don't fit. "
            "Lower max_new_tokens."
        )
    editors = [*open_editors(adapter), *plans]
    pads_first = frame.real.int().argsort(dim=1, stable=True)
    if not (real := frame.real.gather(1, pads_first)).equal(frame.real):
        if any(each.has_mask for plan in editors if isinstance(plan, Plan) for each in plan.selectors):
            raise AnchorHooksError("An edit selects with a mask, so pad its prompts on the left, as generation does.")
        frame = replace(frame, real=real, tokens=frame.ids.gather(1, pads_first))
    for editor in editors:
        editor.check(replace(frame, to_come=steps - 1, is_generated=True))
    return frame


def shown_prompts(prompts: Lines, frame: Frame) -> list[str]:
    """Each prompt as text. Of a chat, that is its last message."""
    if not is_text(prompts):
        return [frame.tokenization.decode(ids[real].tolist()) for ids, real in zip(frame.ids, frame.real, strict=True)]
    given = as_python(prompts)
    assert isinstance(given, str | Sequence)
    lines = [given] if isinstance(given, str) or isinstance(given[0], Mapping) else list(map(as_python, given))
    return [line if isinstance(line, str) else str(line[-1].get("content")) for line in lines]  # type: ignore[index]
