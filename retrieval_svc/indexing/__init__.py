"""Builds the index, and keeps it in step with the config."""
