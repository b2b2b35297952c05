"""KV that a daemon keeps by content. It gives out ordinary keys, and moves no bytes to peers."""
