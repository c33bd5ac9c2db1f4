"""Puts a backend's questions (elicitation, sampling and roots) to clients of either era."""
