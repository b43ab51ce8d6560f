"""What the node, the client and the commands all need of the machine. It imports nothing else of ours."""
