"""Kubernetes: finds pods, reads their logs, evicts them, takes Leases and posts Events."""
