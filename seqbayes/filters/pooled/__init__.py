"""Keys that share unknowns. This is the nested filter with many inner series, whose log likelihoods are summed."""
