"""The one way that anything gets onto a model: edits, recordings and sweeps all open a `Scope`."""

import functools
import inspect
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, cast

import einops
import torch
from torch import Tensor, nn

from anchor_adapters.attachments import Attachments, HookKey, hooks_at, others_hooks
from anchor_adapters.base import Adapter, is_passive
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.interrupts import Turns, surely
from anchor_adapters.packing import EditStates
from anchor_adapters.passes import Method, Watcher
from anchor_adapters.points import EMBEDDINGS, STREAM, Point, Tap


class Editor(ABC):
    """Something that changes states at some `points`."""

    points: Collection[Point]

    @abstractmethod
    def for_pass(self, frame: Frame) -> EditStates:
        """What it does in a pass."""

    def prepare(self, scope: Scope) -> None:  # noqa: B027
        """Make any change to the model that it needs, through the attachments of a `scope` that has it alone."""

    def check(self, frame: Frame) -> None:  # noqa: B027
        """Refuse a prompt that it can't edit as asked."""

    def check_start(self, frame: Frame, earlier: Frame | None) -> None:  # noqa: B027
        """Refuse a pass that starts from states which it has not edited as asked, in an `earlier` pass or none."""


class Observer(ABC):
    """Something that is shown the states at some `points`, and wherever an editor acts."""

    points: Collection[Point]

    def begin(self, frame: Frame, editors: Sequence[Editor]) -> None:  # noqa: B027
        """Be told of a pass, before its first block runs."""

    @abstractmethod
    def read(self, point: Point, arriving: Tensor, leaving: Tensor) -> None:
        """Be shown the states from before the first and after the last hook at a point: one tensor, if they agree."""


class Scope:
    """Editors and an observer on a model for a while. All comes off again on any exit, and no copy of the model has it.

    Use `following` for the user's own calls, which all the open scopes share, or `run` for a pass of ours, which the
    other scopes never see.
    """

    def __init__(self, adapter: Adapter, editors: Sequence[Editor] = (), observer: Observer | None = None) -> None:
        self.adapter, self.editors, self.observer = adapter, editors, observer
        self.edited_points = {point for editor in editors for point in editor.points}
        self.attachments = Attachments()
        self.is_private = False
        self.is_followed = True
        """Whether the watcher states each pass."""
        self.frame: Frame | None = None
        """The pass that is under way."""
        self.last_frame: Frame | None = None
        self._edits: list[EditStates] = []
        self._board = _Board.of(adapter)

    @contextmanager
    def following(self) -> Iterator[None]:
        """A context in which this scope takes part in every call of the model."""
        try:
            self._open()
            yield
        finally:
            surely(self.attachments.remove, self.attachments.remove)

    def run[Result](self, frame: Frame, work: Callable[[], Result]) -> Result:
        """Call `work`, which runs the model once on `frame`, with this scope alone on it and with dropout off."""

        def begin_and_work() -> Result:
            self._board.begin(frame)
            return work()

        return self._privately(begin_and_work)

    def generate[Result](self, prompts: Frame, steps: int, work: Callable[[], Result]) -> Result:
        """The same for `work` that continues some `prompts`, whose passes the watcher then states."""

        def follow() -> Result:
            self.is_followed = True
            watcher = self._board.shared["watcher"]
            return cast(Result, watcher.generate(lambda **_: work(), input=prompts.ids, max_new_tokens=steps))

        return self._privately(follow)

    def begin(self, frame: Frame | None, editors: Sequence[Editor]) -> None:
        """Start a pass in which all these `editors` act, or with None end it."""
        if frame is not None and frame.tokenization is not self.adapter.tokenization:
            frame = replace(frame, tokenization=self.adapter.tokenization)  # another scope's adapter stated it
        self.frame = frame
        if frame is None:
            return
        ends_prompt = frame.start < (frame.prompt_columns or 0) <= frame.real.shape[1]
        for editor in self.editors if ends_prompt and not self.is_private else ():
            editor.check(frame)
            editor.check_start(frame, self.last_frame)
        self._edits = [editor.for_pass(frame) for editor in self.editors]
        self.last_frame = frame
        if self.observer is not None:
            self.observer.begin(frame, editors)
            for point in self.observer.points:
                hooks = hooks_at(self._tap(point))
                hooks.move_to_end(HookKey("first", point), last=False)
                hooks.move_to_end(HookKey("last", point))

    def edit(self, point: Point, states: Tensor) -> Tensor:
        """The states that leave a point, after this scope's editors."""
        edits = self._edits
        if self.frame is None or (states.shape[:2] != self.frame.shape and point.name not in EMBEDDINGS):
            reason = (
                "a part of the model was called directly" if self.frame is None else f"{point} sees only some tokens"
            )
            frame = replace(Frame.unpadded(states, self.adapter.tokenization), blind_spot=reason)
            edits = [editor.for_pass(frame) for editor in self.editors]
        for edit in edits:
            states = edit(point, states)
        return states

    def _privately[Result](self, work: Callable[[], Result]) -> Result:
        def open_and_work() -> Result:
            self.is_private, self.is_followed = True, False
            self._open()
            for module in self.adapter.modules():
                if module.training:
                    self.attachments.set_attribute(module, "training", False)
            for editor in self.editors:
                editor.prepare(self)
            return work()

        return self._board.turns.run(lambda: surely(open_and_work, self.attachments.remove))

    def _open(self) -> None:
        board, attachments = self._board, self.attachments
        watcher = board.shared.get("watcher") or self.adapter.watcher()
        watcher.listener = board.begin
        attachments.put(board.shared, "watcher", watcher)
        attachments.put(board.scopes, self, None)
        for module, name, stand_in in watcher.methods():
            attachments.wrap_method(module, name, functools.partial(board.followed, stand_in))
        _suspend_compiled_code(attachments)
        for point in self.edited_points:
            self._add_hook(point, "edit", _Dispatcher.edit)
        for point in self.observer.points if self.observer else ():
            self._add_hook(point, "first", _Dispatcher.note_arriving)
            self._add_hook(point, "last", _Dispatcher.show_leaving)

    def _add_hook(self, point: Point, role: str, method: Method) -> None:
        tap = self._tap(point)
        hooks = hooks_at(tap)
        self.attachments.add_hook(tap, HookKey(role, point), method.__get__(_Dispatcher(self._board, point, tap)))
        # So that `output_hidden_states` shows edited states, whether or not it was ever asked for before.
        for key in [key for key, hook in hooks.items() if is_passive(hook)]:
            hooks.move_to_end(key)

    def _tap(self, point: Point) -> Tap:
        tap = self.adapter.tap(point)
        assert tap is not None, point
        return tap


def open_editors(adapter: Adapter) -> tuple[Editor, ...]:
    """The editors that the user's own calls of this model now go through."""
    scopes = list(_Board.of(adapter).scopes)
    return tuple(editor for scope in scopes if not scope.is_private for editor in scope.editors)


def is_hooked(adapter: Adapter) -> bool:
    """Whether an edit, or hooks that aren't ours, are on the model."""
    return bool(open_editors(adapter)) or adapter.has_others_hooks()


class _Board:
    """What the scopes on one model share. While none is open, it holds nothing of the model."""

    _by_model: ClassVar[weakref.WeakKeyDictionary[nn.Module, _Board]] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self.scopes: dict[Scope, None] = {}
        self.shared: dict[str, Watcher] = {}
        self.arriving: dict[Point, Tensor] = {}
        self.turns = Turns()
        """Hooks belong to the whole model, so threads take turns with it."""

    @classmethod
    def of(cls, adapter: Adapter) -> _Board:
        return cls._by_model.setdefault(adapter.core, cls())

    @property
    def active(self) -> list[Scope]:
        """The scopes that take part in the pass under way."""
        scopes = list(self.scopes)
        return scopes if len(scopes) < 2 else [scope for scope in scopes if scope.is_private][-1:] or scopes

    def begin(self, frame: Frame | None) -> None:
        scopes = self.active
        editors = [editor for scope in scopes for editor in scope.editors]
        for scope in scopes:
            scope.begin(frame, editors)

    def followed(self, stand_in: Method, method: Method) -> Method:
        """`method`, run through the watcher's stand-in for it."""

        def follow(*args: Any, **kwargs: Any) -> object:
            scopes = self.active
            if not scopes or not scopes[0].is_followed:
                return method(*args, **kwargs)
            result = stand_in(method, *args, **kwargs)
            if inspect.isgenerator(result):
                return self._while_open(scopes, result)
            self._check_open(scopes)  # `generate` may have run in a thread that outlived the block
            return result

        @functools.wraps(method)  # transformers reads the signature of `forward`
        def call(*args: Any, **kwargs: Any) -> object:
            return self.turns.run(functools.partial(follow, *args, **kwargs))

        return call

    def _while_open(self, scopes: list[Scope], steps: Iterator[object]) -> Iterator[object]:
        self._check_open(scopes)
        for step in steps:
            yield step
            self._check_open(scopes)

    def _check_open(self, scopes: list[Scope]) -> None:
        if any(scope.editors and scope not in self.scopes for scope in scopes):
            raise AnchorHooksError(
                "This generation started inside `with edit.applied(model)`, and the block ended before it did. "
                "Consume all of it inside the block."
            )


class _Dispatcher:
    """The hooks at one point, which serve every scope that is active."""

    def __init__(self, board: _Board, point: Point, tap: Tap) -> None:
        self.board, self.point, self.tap = board, point, tap

    def note_arriving(self, _: nn.Module, *arguments: Any) -> None:
        if self._observing(has_asked=True):
            states = self.tap.read(arguments)
            may_be_overwritten = self.tap.in_place or others_hooks(self.tap.module)
            self.board.arriving[self.point] = states.clone() if may_be_overwritten else states

    def edit(self, _: nn.Module, *arguments: Any) -> object:
        scopes = [scope for scope in self.board.active if self.point in scope.edited_points]
        if not scopes:
            return None
        given = self.tap.read(arguments)
        arriving = leaving = self._by_token(given.clone() if self.tap.in_place else given, scopes[0])
        for scope in scopes:
            leaving = scope.edit(self.point, leaving)
        # An observer that didn't ask for this point has no hooks of its own here.
        if others := self._observing(has_asked=False):
            self._show(arriving, leaving, others)
        if leaving is arriving:
            return None
        if leaving.ndim != given.ndim and self.point.name not in EMBEDDINGS:
            leaving = leaving.reshape(given.shape)
        if self.tap.in_place:
            given.copy_(leaving)
            return None
        return self.tap.replaced(arguments, leaving)

    def show_leaving(self, _: nn.Module, *arguments: Any) -> None:
        if scopes := self._observing(has_asked=True):
            arriving, leaving = self.board.arriving.pop(self.point), self.tap.read(arguments)
            self._show(self._by_token(arriving, scopes[0]), self._by_token(leaving, scopes[0]), scopes)

    def _observing(self, has_asked: bool) -> list[Scope]:
        """The scopes with an observer that asked for this point, or with one that didn't."""
        return [
            scope
            for scope in self.board.active
            if scope.observer and scope.frame and (self.point in scope.observer.points) == has_asked
        ]

    def _show(self, arriving: Tensor, leaving: Tensor, scopes: list[Scope]) -> None:
        is_unchanged = arriving is leaving or torch.equal(arriving, leaving)
        if self.point.name != STREAM:  # some blocks, such as Falcon's, go on to add to these in place
            leaving = leaving.clone()
        for scope in scopes:
            assert scope.observer is not None
            scope.observer.read(self.point, leaving if is_unchanged else arriving, leaving)

    def _by_token(self, states: Tensor, scope: Scope) -> Tensor:
        """As `[line, column, width]`, or for heads `[line, column, head, d_head]`."""
        if self.point.name == STREAM:
            if states.ndim != 3:
                raise AnchorHooksError(f"This model's blocks pass on {list(states.shape)}, not a single stream.")
            return states
        if states.ndim == 2 and scope.frame is not None:  # OPT's MLPs take one row for each token
            states = einops.rearrange(states, "(line column) width -> line column width", column=scope.frame.shape[1])
        if self.point.name == "pos_embed" and scope.frame is not None and len(states) == 1:  # one row serves all lines
            states = states.expand(scope.frame.shape[0], -1, -1)
        if self.point.name == "z" and states.ndim == 3:
            heads = scope.adapter.n_heads
            return einops.rearrange(states, "line column (head d_head) -> line column head d_head", head=heads)
        return states


def _suspend_compiled_code(attachments: Attachments) -> None:
    """Compiled code neither sees hooks that came after it, nor forgets those that it saw."""
    # What torch.compiler.set_stance does, in a form that is undone with the rest.
    if dynamo := sys.modules.get("torch._dynamo.eval_frame"):
        attachments.put(vars(dynamo), "_stance", dynamo.DynamoStance("force_eager"))
