"""The client: one API over an embedded daemon or a standalone one."""
