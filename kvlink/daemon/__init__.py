"""The daemon: its state, its ports, and each client's session."""
