"""Typed calls between nodes, the frames that carry them, and the links that carry the frames."""
