"""The retrieval service: finds the tools that a task needs."""
