"""Measurements of a stream, from one cache or across a sweep."""
