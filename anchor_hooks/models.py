"""The parts of the core that are public."""

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Reader, Writer
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.export import export
from anchor_adapters.frame import Frame
from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.model import NGPT
from anchor_adapters.ngpt.runs import find_runs, load
from anchor_adapters.passes import Watcher
from anchor_adapters.points import Point, Tap
from anchor_adapters.positions import Positions, Selector, Token
from anchor_adapters.tokenization import Tokenization
from anchor_adapters.trace import Trace

__all__ = [
    "NGPT",
    "Adapter",
    "AnchorHooksError",
    "Architecture",
    "Frame",
    "Point",
    "Positions",
    "Reader",
    "Selector",
    "Tap",
    "Token",
    "Tokenization",
    "Trace",
    "Watcher",
    "Writer",
    "adapt",
    "export",
    "find_runs",
    "load",
]
