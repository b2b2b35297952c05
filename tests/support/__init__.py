"""What the tests share: caches that can be checked, daemons in both homes, and a relay."""
