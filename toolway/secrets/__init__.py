"""The cluster's tokens, and encryption under its keys."""
