"""Who belongs and who is alive: gossip, agreed topologies, joining, the feature level and the time."""
