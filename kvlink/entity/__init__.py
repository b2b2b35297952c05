"""Link entities. `table.py` has the loop that drives them, and each state's work has its file.

Guards and entry actions run under the daemon's lock, with no I/O. A state's work runs off the lock,
on the one thread that drives the entity. Other threads can only interrupt that one.
"""
