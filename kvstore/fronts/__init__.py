"""The protocols that clients speak. Each turns bytes into requests to the service, and back."""
