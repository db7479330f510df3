"""The two published studies, written with the public API alone."""
