"""`IncrementalTrainer`, which puts the steps of a task in order."""
