"""Learning without forgetting: stay close to the previous model's outputs."""
