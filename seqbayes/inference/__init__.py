"""Whole series: running, smoothing, fitting and scoring."""
