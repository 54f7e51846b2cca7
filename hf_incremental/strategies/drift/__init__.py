"""Measure how far a task moves a chat model from its answers to general requests."""
