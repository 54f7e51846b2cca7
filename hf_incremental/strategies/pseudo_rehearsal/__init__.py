"""Stand in for old data that is gone, with what the model itself generates."""
