"""The ways to restart an engine, behind one interface."""
