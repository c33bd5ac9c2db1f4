"""Embedding models, their download, and the cache of what they computed."""
