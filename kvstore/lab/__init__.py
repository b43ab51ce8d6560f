"""Placement schemes side by side."""
