"""A machine that lends itself to a head node."""
