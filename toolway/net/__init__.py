"""Addresses, listeners and gRPC, set up the same way in every process."""
