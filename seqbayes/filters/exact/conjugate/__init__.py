"""Filters whose posterior stays in the prior's family, so that an update is a few additions."""
