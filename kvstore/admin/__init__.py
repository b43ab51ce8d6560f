"""The operator's side of a node: commands and the status."""
