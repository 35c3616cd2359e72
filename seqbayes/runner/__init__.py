"""Take filters through whole series, and gather the results into a timeline's table."""
