"""The chat benchmark: its tasks, its scores, and one run of a recipe."""
