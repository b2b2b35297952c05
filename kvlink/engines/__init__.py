"""Adapters for inference engines. Each module imports its engine, so import the one you use."""
