"""One discrete unknown, tracked exactly: the forward and backward recursions of a hidden Markov chain."""
