"""Fit the head to old and new labels at once, from statistics of their features."""
