"""Filters: the algorithms behind the beliefs. `protocol` says what each provides, and `planner` picks among them."""
