"""Filters: the algorithms behind the beliefs."""
