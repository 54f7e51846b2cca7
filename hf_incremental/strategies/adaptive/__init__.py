"""Adaptive regularisation: α, λ and the shut-off share follow what the task forgets and what it gains."""
