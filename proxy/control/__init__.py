"""Looks after the engines: probes, restarts, discovery, incidents and the admin port."""
