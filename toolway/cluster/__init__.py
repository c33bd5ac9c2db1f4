"""What members of a cluster share: the config stream, its snapshots, and common bounds."""
