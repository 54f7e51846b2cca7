"""Every task type and method on a pretrained model, beside baselines."""
