"""Moves arcs between nodes when the ring changes. Records are opaque bytes here."""
