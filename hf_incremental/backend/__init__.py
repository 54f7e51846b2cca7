"""Distributed work and CPU kernels: the only home of private torch and Accelerate calls."""
