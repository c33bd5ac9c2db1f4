"""`toolway add` and `toolway import`: from what a user has at hand to entries of `backends`."""
