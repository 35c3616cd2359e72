"""Regimes that move beside linear-Gaussian unknowns: particles that each carry a Kalman filter."""
