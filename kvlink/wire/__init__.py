"""The messages: `peer` between daemons, and `control` between a client and its daemon."""
