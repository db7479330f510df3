# ruff: noqa: I001

# Models
from .models import NGPT as NGPT
from .models import AnchorHooksError as AnchorHooksError
from .models import Architecture as Architecture
from .models import find_runs as find_runs
from .models import load as load
from .models import adapt as adapt

# Subspaces
from .subspaces.subspace import Subspace as Subspace
from .subspaces.fitter import Fitter as Fitter
from .analysis.fitting import StreamFit as StreamFit
from .analysis.fitting import fit as fit
from .analysis.fitting import fit_contrast as fit_contrast

# Edits and losses
from .edits.edit import Edit as Edit
from .edits.operators import Apply as Apply
from .edits.operators import Clamp as Clamp
from .edits.operators import Lobe as Lobe
from .edits.operators import Project as Project
from .edits.operators import Repel as Repel
from .edits.steering import Steer as Steer
from .edits.patch import Patch as Patch
from .models import Token as Token
from .models import Positions as Positions
from .edits.loading import load_edit as load_edit
from .edits.ablation import ablate as ablate
from .edits.ablation import ablation_hooks as ablation_hooks
from .models import export as export
from .edits.losses import Anchor as Anchor
from .edits.losses import AntiSubspace as AntiSubspace
from .edits.attaching import record as record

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
from .models import Trace as Trace
from .analysis.arms import Grid as Grid
from .analysis.sweeps import sweep as sweep
from . import plot as plot

# From a question to an answer
from .questions.generating import generate as generate
from .questions.patching import patch_map as patch_map
from .questions.tuning import tune as tune
from .questions.tuning import Tuned as Tuned
from .questions.auditing import audit as audit
from .questions.audit_report import Audit as Audit

# Anchoring a pretrained model
from .anchoring.procedure import anchor as anchor
from .anchoring.result import Anchored as Anchored
from .anchoring.result import AnchoringError as AnchoringError

# For your own operator, selector or model family
from .edits.edit import Operator as Operator
from .edits.operators import SubspaceOperator as SubspaceOperator
from .edits.plan import Site as Site
from .models import Selector as Selector
from .models import Frame as Frame
from .models import Adapter as Adapter
from .models import Point as Point
from .models import Tap as Tap
from .models import Tokenization as Tokenization
from .models import Watcher as Watcher
from .models import Writer as Writer
from .models import Reader as Reader

# Training from scratch
from .training.specification import Training as Training
from .training.batch import Batch as Batch
from .training.terms import Step as Step
from .training.terms import Term as Term
from .training import schedules as schedules
from .trainer import history as history
from .trainer import train as train
from .trainer import train_many as train_many

# The color task and the studies
from . import colors as colors
from .colors.training.recipe import Concept as Concept
from .colors.training.recipe import Recipe as Recipe
from .colors.studies.scoring import score as score
from .colors.studies.report import Study as Study
from .colors.studies.study import run_study as run_study
