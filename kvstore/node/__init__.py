"""One node, without its HTTP server. The simulator runs exactly this code."""
