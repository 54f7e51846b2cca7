"""Keep a model's weights and outputs near what earlier tasks need."""
