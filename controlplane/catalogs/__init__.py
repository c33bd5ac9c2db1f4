"""Keeps each backend's catalog in step with its document or its server's list of tools."""
