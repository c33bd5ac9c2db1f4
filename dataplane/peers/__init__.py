"""Passes requests between workers."""
