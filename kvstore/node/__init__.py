"""One running node: its parts put together, and the process around them."""
