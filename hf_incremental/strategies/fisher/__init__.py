"""Each weight's importance: the diagonal Fisher information, summed over tasks."""
