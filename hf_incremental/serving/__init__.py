"""Export, calibration and `Predictor`. Only `torch_runtime`, `calibration` and `export` import torch."""
