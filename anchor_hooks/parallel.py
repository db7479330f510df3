"""Running independent jobs through joblib, with progress."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import joblib
import psutil
from joblib.parallel import LokyBackend, MultiprocessingBackend, ThreadingBackend, get_active_backend
from tqdm.auto import tqdm

from anchor_adapters.errors import AnchorHooksError, whole_number


def job_count(jobs: int | None, tasks: int, all_cores: bool = True) -> int:
    """Without `jobs`, one worker for each core, or unless `all_cores` as many as the active backend defaults to."""
    if jobs is None and not all_cores:
        return min(joblib.effective_n_jobs(None), tasks)
    if jobs in (None, -1):
        return min(joblib.effective_n_jobs(-1), tasks)
    return min(whole_number("jobs", jobs, 1), tasks)


def run_jobs[Result](
    function: Callable[..., Result], arguments: Sequence[tuple[object, ...]], jobs: int, what: str, progress: bool
) -> Iterator[Result]:
    """`function` on each tuple of arguments, in order, on the active joblib backend."""
    backend = get_active_backend()[0]
    if isinstance(backend, LokyBackend | MultiprocessingBackend):
        function = functools.partial(_as_worker_of, os.getpid(), function)
    parallel = joblib.Parallel(
        jobs, return_as="generator" if backend.supports_return_generator else "list", batch_size=1
    )
    results = parallel(joblib.delayed(function)(*each) for each in arguments)
    return iter(tqdm(results, total=len(arguments), desc=what, unit="run", disable=not progress))


def is_local() -> bool:
    """Whether the active backend runs its jobs on this machine."""
    return isinstance(get_active_backend()[0], LokyBackend | MultiprocessingBackend | ThreadingBackend)


def backend_named(backend: str | None) -> contextlib.AbstractContextManager[object]:
    """A context for a joblib backend. Without a name, whichever is active: local processes unless you chose one."""
    try:
        return joblib.parallel_config() if backend is None else joblib.parallel_config(backend)
    except (ValueError, ImportError) as error:
        raise AnchorHooksError(f"Can't use the joblib backend {backend!r}: {error}") from error


def _as_worker_of[Result](caller: int, function: Callable[..., Result], *arguments: object) -> Result:
    if caller != os.getpid():
        _end_with(caller)
    return function(*arguments)


@functools.cache
def _end_with(caller: int) -> None:
    """End this worker when the process `caller` ends. Otherwise a killed command's runs go on, and hold their locks."""

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(caller)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
