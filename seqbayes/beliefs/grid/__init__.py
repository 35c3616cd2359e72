"""The grid that places itself."""
