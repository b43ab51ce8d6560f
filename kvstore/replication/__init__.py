"""Plain reads and writes: rounds of calls to a key's owners, their tallies, and the owners' side."""
