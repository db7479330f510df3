"""Models, their files, and what differs between TransformerLens model classes. Nothing here edits a stream."""
