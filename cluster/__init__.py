"""Who owns what, and who is alive. Records pass through this package as opaque bytes."""
