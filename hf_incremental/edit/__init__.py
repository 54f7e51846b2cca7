"""Change what a trained model knows, without training. Each function changes the model and its state in memory."""
