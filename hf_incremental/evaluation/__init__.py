"""Measure what a model has kept and learned."""
