"""Teach a Hugging Face model new labels and data without its old training set."""

__version__ = "0.1.0"
