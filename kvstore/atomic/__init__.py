"""Atomic operations: Paxos on each key, beside the register that plain writes use.

`routing` takes an operation to one owner, whose `proposer` runs it in the `steps` prepare, accept and
commit. Each owner answers those as an `acceptor`. `reads` serves linearizable reads, mostly without Paxos.
"""
