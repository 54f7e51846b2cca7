"""The parts of speed.py. `ours`, `stock`, `peers` and `gradients` hold the jobs, which run in their own processes."""
