"""Runs requests in NumPy and in Bulkhead, and compares them. See docs/development.md."""
