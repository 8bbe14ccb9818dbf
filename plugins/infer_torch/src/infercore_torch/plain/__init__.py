"""The plain path: torch's own operators, on any device."""
