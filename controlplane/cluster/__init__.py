"""What the control plane gives workers and retrieval services: config, membership and shared records."""
