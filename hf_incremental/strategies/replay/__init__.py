"""Choose which rows to store, and mix them into later tasks."""
