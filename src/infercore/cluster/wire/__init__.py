"""The messages between machines, and the checks on whatever arrives."""
