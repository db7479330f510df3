"""A run's files: the finished checkpoint, and the state that lets an interrupted run resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.io.container import Document, Format
from anchor_adapters.io.files import PathLike, local_path, reading, write_atomically
from anchor_adapters.ngpt.model import NGPT
from anchor_adapters.ngpt.runs import load
from anchor_hooks.training.fingerprint import differences
from anchor_hooks.training.stepper import Stepper

RESUME_FORMAT = Format("training_state", version=1)
History = list[Document]


class RunFiles:
    """The files of one run in the folder `out`."""

    def __init__(self, out: PathLike, identity: Document) -> None:
        self.identity = identity
        self.checkpoint = local_path(out) / f"{identity['name']}-s{identity['seed']}.safetensors"
        self.partial = self.checkpoint.with_suffix(".partial")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from training the same run. The system frees the lock if this one is killed."""
        lock = filelock.FileLock(self.checkpoint.with_name(f".{self.checkpoint.stem}.lock"), timeout=0)
        try:
            self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise AnchorHooksError(f"Another process is training {self.checkpoint}. Wait for it to end.") from None
        except OSError as error:
            raise AnchorHooksError(f"Can't write to {self.checkpoint.parent}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)  # safe now: whoever comes next finds the finished run

    def finished(self) -> NGPT | None:
        """The finished run, if there is one. A run of another recipe under this name is refused."""
        if not self.checkpoint.exists():
            return None
        model = load(self.checkpoint)
        self._check_same(self.checkpoint, model.provenance.get("recipe", {}) | {"seed": model.provenance.get("seed")})
        return model

    def finish(self, model: NGPT) -> None:
        """Save the finished run, and drop the state for resuming it."""
        model.save(self.checkpoint)
        self.partial.unlink(missing_ok=True)

    def save_progress(self, stepper: Stepper, history: History) -> None:
        """Save what `resume` needs."""
        document = {"identity": self.identity, "history": history}
        write_atomically({self.partial: RESUME_FORMAT.pack(document, stepper.state())})

    def resume(self, stepper: Stepper) -> History:
        """Put any saved state into `stepper`, and return the epochs done so far."""
        if not self.partial.exists():
            return []
        with reading(self.partial):
            document, tensors = RESUME_FORMAT.read(self.partial)
        self._check_same(self.partial, document["identity"])
        stepper.restore(tensors)
        return document["history"]

    def _check_same(self, path: Path, found: Document) -> None:
        if differing := differences(self.identity, found):
            raise AnchorHooksError(
                f"{path} holds a run of a different recipe (it differs in {', '.join(differing)}), and is left as it "
                "is. Choose another folder or recipe name, or delete that file."
            )
