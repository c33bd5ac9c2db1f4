"""The bounds on sessions. Workers and control planes must agree on them, so neither is a setting."""

# A session without a request or an open stream for this long is over. The store keeps its record as long.
IDLE_SECONDS = 24 * 3600
# Many clients never end a session. Past this a caller's quiet ones leave memory, and return if used.
# The store holds as many open records for one caller.
MAX_SESSIONS_PER_CALLER = 10_000
