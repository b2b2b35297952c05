"""Pulls, pushes and copies, and the short requests that a client makes of its peers."""
