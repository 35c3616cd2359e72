"""A TOML file and a table become a prior and steps; queries become columns. No mathematics happens here."""
