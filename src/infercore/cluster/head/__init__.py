"""The machine that schedules: it keeps track of the nodes, plans, and recovers."""
