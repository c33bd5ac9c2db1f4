"""A client's request while it runs, and what is recorded of it."""
