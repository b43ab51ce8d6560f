"""Who owns what: the ring, its tokens and balance, topologies, and the edits between them."""
