"""Turns an OpenAPI document into a catalog: tool definitions and request plans."""

from controlplane.openapi.compiler import compile_document
from controlplane.openapi.source.fetching import fetch

__all__ = ["compile_document", "fetch"]
