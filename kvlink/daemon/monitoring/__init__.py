"""Seeing a daemon from outside: metrics, events and logs."""
