"""Jointly normal unknowns, tracked exactly by a square-root Kalman filter and smoother."""
