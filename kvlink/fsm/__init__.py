"""The tables of legal moves: one for link entities, and one for links. No I/O."""
