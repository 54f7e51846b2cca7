"""The methods that keep what a model knew, each a `Strategy` in a folder of its own."""
