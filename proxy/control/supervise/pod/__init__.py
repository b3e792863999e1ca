"""What a sidecar shares with the container of its engine."""
