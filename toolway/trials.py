"""What control planes and workers agree on about the calls that admins try."""

# Of the arguments, and of the result. Either may pass through etcd, whose values end at 1.5 MiB.
MAX_TRIAL_BYTES = 1024 * 1024
# Someone waits at a screen. Past this the worker cancels the call.
TRIAL_SECONDS = 45
