"""Copies within this process: on the host, on a device, and through bounded buffers."""
