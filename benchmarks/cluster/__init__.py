"""Measurements of a cluster whose nodes are processes on this machine."""
