"""The methods that keep what a model knew. Each folder has its `Strategy` in `strategy.py`, beside its mathematics."""
