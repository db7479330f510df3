"""The SCA authors' conditions, and the results that they published. Shown for comparison; no verdict reads them."""

CONTROL, ANCHORED = "lam0", "either-t100"
FALLBACK = "fallback"
"""Our own extension, which is none of their conditions."""
CONDITIONS = {
    CONTROL: "un-anchored",
    "lam0.1": "bare anchor",
    "end90-hold30": "anchor and anti-subspace term",
    ANCHORED: "full recipe",
}

PLACEMENT = {
    "held_out_accuracy": ("1.000", "0.997", "0.992", "0.995"),
    "margin": ("≈ 0", "0.27", "0.61", "0.74"),
    "mean_alignment": ("−0.04", "0.53", "0.09", "0.05"),
    "grading_r2": (None, None, None, "0.79"),
}
POOLED_GRADING = (None, "0.64", "0.77", "0.82")
LATE_OP2_R2 = dict(zip(CONDITIONS, ("0.61", "0.03", "0.32", "0.60"), strict=True))

VERDICTS = {
    "suppression": {"H1": "holds", "H2": "partial", "H3": "holds", "H4": "holds", "H5": "holds"},
    "probes": {"H1": "holds", "H2": "not resolved"},
}

FIGURES = {
    "red accuracy, primary": "0.09",
    "red accuracy, embedding": "0.16",
    "red accuracy, lobe": "0.60",
    "red accuracy, last": "barely bites",
    "non-red deficit, primary": "0.024, mostly one seed",
    "non-red deficit, operands": "near 0",
    "damage by dose bin": "about 0, 0, 0, 0.2, 0.9",
    "seed agreement on red answers": "0.13",
    "share of red answers that are neighbors": "about half",
    "amplification": "below 1",
    "embedding alignment of +": "0.28",
    "embedding alignment of =": "0.40",
    "op2 R² at a constant site": "−0.5594",
    "op2 R² from the op1 position": "−1.59 to −1.34",
    "correlation of decoded R with alignment": "0.43",
    "correlation of decoded G and B with alignment": "about −0.32",
    "largest |r| of probe error with the partner mean": "≤ 0.08",
}
