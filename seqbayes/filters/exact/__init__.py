"""Filters with a closed form. Many of one kind can be held in arrays, as a batch."""
