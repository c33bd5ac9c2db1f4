"""Calls a REST service by the plans in its catalog."""

from dataplane.rest.backend import RestBackend

__all__ = ["RestBackend"]
