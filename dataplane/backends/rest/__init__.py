"""Calls a REST service by the plans in its catalog."""

from dataplane.backends.rest.backend import RestBackend

__all__ = ["RestBackend"]
