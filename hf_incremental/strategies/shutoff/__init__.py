"""Fisher shut-off: freeze the important weights, or pull them back after each step."""
