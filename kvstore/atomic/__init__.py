"""Paxos on each key, beside the record that plain writes use, and the reads that are linearizable with it.

`routing` takes an operation to one owner. Its `proposer` runs the `phases` prepare, accept and commit, and
between the first two works out the new state by `applying` the changes. Each owner answers as an `acceptor`.
"""
