"""Steer, erase and anchor concepts in a transformer's residual stream, and measure what that did.

The public names load on first use, so that the command line starts at once.
"""

lazy from anchor_hooks import colors, plot
lazy from anchor_hooks.analysis import metrics
lazy from anchor_hooks.analysis.arms import Grid
lazy from anchor_hooks.analysis.caching import cache_stream, run_with_cache
lazy from anchor_hooks.analysis.fitting import StreamFit, fit, fit_contrast
lazy from anchor_hooks.analysis.maps import (
    accuracy,
    alignment,
    amplification,
    check_contract,
    damage,
    displacement,
    enforce_contract,
    order_statistic,
    response,
    write_bound,
    writes,
)
lazy from anchor_hooks.analysis.metrics import Metric
lazy from anchor_hooks.analysis.probes import probe_map
lazy from anchor_hooks.analysis.sweeps import sweep
lazy from anchor_hooks.anchoring.procedure import anchor
lazy from anchor_hooks.anchoring.result import Anchored, AnchoringError
lazy from anchor_hooks.colors.studies.report import Study
lazy from anchor_hooks.colors.studies.scoring import score
lazy from anchor_hooks.colors.studies.study import run_study
lazy from anchor_hooks.colors.training.recipe import Concept, Recipe
lazy from anchor_hooks.edits.ablation import ablate, ablation_hooks
lazy from anchor_hooks.edits.attaching import record
lazy from anchor_hooks.edits.edit import Edit, Operator
lazy from anchor_hooks.edits.loading import load_edit
lazy from anchor_hooks.edits.losses import Anchor, AntiSubspace
lazy from anchor_hooks.edits.operators import Apply, Clamp, Lobe, Project, Repel, SubspaceOperator
lazy from anchor_hooks.edits.patch import Patch
lazy from anchor_hooks.edits.plan import Site
lazy from anchor_hooks.edits.steering import Steer
lazy from anchor_hooks.models import (
    NGPT,
    Adapter,
    AnchorHooksError,
    Architecture,
    Frame,
    Point,
    Positions,
    Reader,
    Selector,
    Tap,
    Token,
    Tokenization,
    Trace,
    Watcher,
    Writer,
    adapt,
    export,
    find_runs,
    load,
)
lazy from anchor_hooks.questions.audit_report import Audit
lazy from anchor_hooks.questions.auditing import audit
lazy from anchor_hooks.questions.generating import generate
lazy from anchor_hooks.questions.patching import patch_map
lazy from anchor_hooks.questions.tuning import Tuned, tune
lazy from anchor_hooks.subspaces.fitter import Fitter
lazy from anchor_hooks.subspaces.subspace import Subspace
lazy from anchor_hooks.trainer import history, train, train_many
lazy from anchor_hooks.training import schedules
lazy from anchor_hooks.training.batch import Batch
lazy from anchor_hooks.training.specification import Training
lazy from anchor_hooks.training.terms import Step, Term

__all__ = [  # noqa: RUF022 (by topic)
    # Models
    "NGPT",
    "AnchorHooksError",
    "Architecture",
    "find_runs",
    "load",
    "adapt",
    # Subspaces
    "Subspace",
    "Fitter",
    "StreamFit",
    "fit",
    "fit_contrast",
    # Edits and losses
    "Edit",
    "Apply",
    "Clamp",
    "Lobe",
    "Project",
    "Repel",
    "Steer",
    "Patch",
    "Token",
    "Positions",
    "load_edit",
    "ablate",
    "ablation_hooks",
    "export",
    "Anchor",
    "AntiSubspace",
    "record",
    # Analysis
    "cache_stream",
    "run_with_cache",
    "accuracy",
    "alignment",
    "amplification",
    "check_contract",
    "damage",
    "displacement",
    "enforce_contract",
    "order_statistic",
    "response",
    "write_bound",
    "writes",
    "probe_map",
    "metrics",
    "Metric",
    "Trace",
    "Grid",
    "sweep",
    "plot",
    # From a question to an answer
    "generate",
    "patch_map",
    "tune",
    "Tuned",
    "audit",
    "Audit",
    # Anchoring a pretrained model
    "anchor",
    "Anchored",
    "AnchoringError",
    # For your own operator, selector or model family
    "Operator",
    "SubspaceOperator",
    "Site",
    "Selector",
    "Frame",
    "Adapter",
    "Point",
    "Tap",
    "Tokenization",
    "Watcher",
    "Writer",
    "Reader",
    # Training from scratch
    "Training",
    "Batch",
    "Step",
    "Term",
    "schedules",
    "history",
    "train",
    "train_many",
    # The color task and the studies
    "colors",
    "Concept",
    "Recipe",
    "score",
    "Study",
    "run_study",
]
