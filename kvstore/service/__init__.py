"""The one door to the store. A front hands it typed requests, and it checks limits, grants and load."""
