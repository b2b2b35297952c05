"""Wiring: threads, timers, the listener and the control service."""
