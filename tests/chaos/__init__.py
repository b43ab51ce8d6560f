"""Real node processes under load and faults. Run `python -m tests.chaos --help`."""
