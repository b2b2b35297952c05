"""The connector's use of a store. Whatever fails here costs a recompute, and nothing more."""
