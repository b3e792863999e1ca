"""Who may ask, and what browsers may read."""
