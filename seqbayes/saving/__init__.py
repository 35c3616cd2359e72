"""Beliefs as text."""
