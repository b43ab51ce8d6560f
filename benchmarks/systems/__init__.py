"""The systems that are measured: how each is started on loopback, filled and driven."""
