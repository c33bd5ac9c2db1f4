"""How a request reaches a backend: connections, replicas, deadlines and concurrency limits."""
