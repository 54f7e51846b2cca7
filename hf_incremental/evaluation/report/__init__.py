"""What each task kept and lost, from a checkpoint's manifest: as JSON, as text and as one HTML page."""
