"""Elastic Weight Consolidation."""
