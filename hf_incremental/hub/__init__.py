"""Publish a checkpoint on the Hugging Face Hub: which files go, where they may go, and the model card."""
