"""The two published studies, which reach edits and analyses by their public names."""
