"""Moves the bytes of a walk: over a socket, out of another process, or within this one."""
