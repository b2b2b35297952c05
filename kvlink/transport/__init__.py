"""Moving KV between two daemons, or within one. It knows no keys, and may block in any call."""

from kvlink.transport.base import CancelCheck, Sending
from kvlink.transport.paths import Paths, require_known
from kvlink.transport.route import Route

__all__ = ["CancelCheck", "Paths", "Route", "Sending", "require_known"]
