"""Random models with a known answer, to count how often a belief is right, loud or silently wrong."""
