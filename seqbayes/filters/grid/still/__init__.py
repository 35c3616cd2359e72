"""The grid for unknowns that stay still, whose posterior can be evaluated anywhere."""
