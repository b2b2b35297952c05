"""What the tests share: caches that can be checked, daemons in both modes, and a relay."""
