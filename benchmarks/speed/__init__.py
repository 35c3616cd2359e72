"""The speed table: seqbayes beside its peers, on the same data."""
