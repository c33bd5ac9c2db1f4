"""Reads the schemas of a document, and writes them out as self-contained JSON Schema."""
