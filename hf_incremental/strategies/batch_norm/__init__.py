"""Keep the running statistics of batch norms."""
