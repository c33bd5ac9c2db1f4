"""Reads a query, and scores the candidates that the engines propose."""
