"""Background work that makes copies equal, mends damage and purges what is deleted."""
