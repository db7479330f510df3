# ruff: noqa: I001

# Models
from .models import NGPT as NGPT
from .models import AnchorHooksError as AnchorHooksError
from .models import Architecture as Architecture
from .models import find_runs as find_runs
from .models import load as load

# Subspaces
from .subspaces.subspace import Subspace as Subspace
from .subspaces.fitter import Fitter as Fitter
from .analysis.fitting import StreamFit as StreamFit
from .analysis.fitting import fit as fit
from .analysis.fitting import fit_contrast as fit_contrast

# Edits and losses
from .hooks.edit import Edit as Edit
from .hooks.operators import Apply as Apply
from .hooks.operators import Lobe as Lobe
from .hooks.operators import Project as Project
from .hooks.operators import Repel as Repel
from .hooks.operators import Steer as Steer
from .hooks.patch import Patch as Patch
from .hooks.positions import Token as Token
from .hooks.storage import load_edit as load_edit
from .hooks.ablation import ablate as ablate
from .hooks.ablation import ablation_hooks as ablation_hooks
from .models import export as export
from .hooks.losses import Anchor as Anchor
from .hooks.losses import AntiSubspace as AntiSubspace
from .hooks.recording import record as record

# Analysis
from .analysis.caching import cache_stream as cache_stream
from .analysis.caching import run_with_cache as run_with_cache
from .analysis.maps import accuracy as accuracy
from .analysis.maps import alignment as alignment
from .analysis.maps import amplification as amplification
from .analysis.maps import check_contract as check_contract
from .analysis.maps import damage as damage
from .analysis.maps import displacement as displacement
from .analysis.maps import enforce_contract as enforce_contract
from .analysis.maps import order_statistic as order_statistic
from .analysis.maps import response as response
from .analysis.maps import write_bound as write_bound
from .analysis.maps import writes as writes
from .analysis.probes import probe_map as probe_map
from .analysis import metrics as metrics
from .analysis.metrics import Metric as Metric
from .analysis.trace import Trace as Trace
from .analysis.sweeps import Grid as Grid
from .analysis.sweeps import sweep as sweep
from . import plot as plot

# The color task, training and the studies
from . import colors as colors
from .training.recipe import Concept as Concept
from .training.recipe import Recipe as Recipe
from .training.trainer import history as history
from .training.trainer import train as train
from .training.trainer import train_many as train_many
from .studies.scoring import score as score
from .studies.report import Study as Study
from .studies.study import run_study as run_study
