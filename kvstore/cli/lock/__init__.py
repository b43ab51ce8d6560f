"""`kvstore lock`, which runs a command while it holds a lock."""
