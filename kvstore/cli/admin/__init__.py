"""The commands that show, repair and change a running cluster."""
