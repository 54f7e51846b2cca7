"""`IncrementalTrainer`, which runs a task's strategies through `Trainer`. No method of learning lives here."""
