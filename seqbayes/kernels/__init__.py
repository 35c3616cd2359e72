"""Sequential loops over plain arrays, written once and compiled only when the job is long."""
