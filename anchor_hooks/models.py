"""The parts of the adapters that are public."""

from anchor_adapters.checkpoints.runs import Run, find_runs, load
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.export import export
from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.model import NGPT

__all__ = ["NGPT", "AnchorHooksError", "Architecture", "Run", "export", "find_runs", "load"]
