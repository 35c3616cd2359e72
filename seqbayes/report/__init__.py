"""A run as one HTML page that stands alone, for someone who will not read a table of numbers."""
