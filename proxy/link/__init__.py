"""What control and workers know of each other, and say to each other."""
