"""Measurements of speed, scaling and accuracy. Run each from the root of the checkout with `python -m`."""
