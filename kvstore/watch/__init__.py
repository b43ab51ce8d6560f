"""Watching. Each node's change log only says which keys to read; an event is what a majority then holds.

`logs` serves the log to other nodes. A node's `feed` follows all logs once, for all its watchers, and `reads`
the keys. A `stream` is one watcher: it catches up from its cursor by itself, and then follows the feed.
`losses` ends it when it could have missed a write.
"""
