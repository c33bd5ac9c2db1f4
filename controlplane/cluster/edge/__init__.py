"""Edge workers: their tokens, and the limits on what the holder of one may say and ask."""
