"""Layouts, plans, keys and the cache manager. No sockets, and no clock: callers hand in `now`."""
