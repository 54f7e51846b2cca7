"""The `incremental/` folder beside a model's weights: its format, finding it, and saving it safely."""
