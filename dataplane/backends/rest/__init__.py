"""Calls a REST service by the plans in its catalog."""
