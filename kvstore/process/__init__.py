"""A node as a process: its parts put together, with the real disk, network, clock and credentials."""
