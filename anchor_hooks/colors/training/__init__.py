"""Training anchored nGPTs on the color task."""
