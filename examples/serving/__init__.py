"""Two prefill and two decode workers serve chats. Run `python -m examples.serving`."""
