"""The stock linear head: growing it, and realigning it from statistics of its input."""
