"""The steps that every tool call passes."""
