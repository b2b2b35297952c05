"""Link entities, their table, and what each end says in each state.

All state here belongs to `Context.lock`. Whatever blocks runs outside it, on the one thread that
owns the entity; other threads can only interrupt that one.
"""
