"""The HTTP side that clients talk to."""
