"""What makes several workers one Lifeline: counts that hold for all, and waiting for one another."""
