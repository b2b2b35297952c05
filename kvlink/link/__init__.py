"""Links: a peer and its connections. Whatever does not say that it blocks runs under the lock."""
