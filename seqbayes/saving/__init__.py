"""Beliefs as text: records to JSON and back, the cache, and the reader of format 1."""
