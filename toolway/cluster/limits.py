"""The bounds that workers and control planes must agree on, so that none of them is a setting."""

# A session without a request or an open stream for this long is over. The store keeps its record as long.
IDLE_SECONDS = 24 * 3600
# Many clients never end a session. Past this a caller's quiet ones leave memory, and return if used.
# The store holds as many open records for one caller.
MAX_SESSIONS_PER_CALLER = 10_000
# A trial's arguments and result may pass through etcd, whose values end at 1.5 MiB.
MAX_TRIAL_BYTES = 1024 * 1024
# An admin waits at a screen for a trial. Past this the worker cancels the call.
TRIAL_SECONDS = 45
# Bounds the time that a search takes to read a caller's own tools, which no index holds.
MAX_PERSONAL_TOOLS = 1000
# A worker sends an unanswered batch of calls again for this long. The history remembers batches for longer.
RESEND_SECONDS = 3600
# Bounds what the holders of one worker token add to the roster in the store, and their links to one worker.
MAX_WORKERS_PER_TOKEN = 64
# A backend's health and latency are judged by the calls of this long a time.
HEALTH_WINDOW_SECONDS = 60
