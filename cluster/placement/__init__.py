"""Who owns what: the ring, its tokens and balance, topologies, and the edits that lead from one to the next."""
