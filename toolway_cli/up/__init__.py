"""`toolway up`: runs the three services as child processes, and feeds them from a config file."""
