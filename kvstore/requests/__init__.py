"""Serves clients' requests, whatever their transport. `service.py` is the way in."""
