"""Shares what a worker has among its callers, so that the caller who takes too much is the one who waits."""
