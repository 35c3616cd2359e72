"""The public functions of whole series: `run`, `fit` and `criteria`."""
