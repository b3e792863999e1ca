"""The status page: its files, the last hour that it shows, and the demo's controls."""
