"""Transactions over any keys, built from atomic operations on single ones.

The `coordinator` locks the keys, runs the `validation`, and commits by one change of the `ledger`. `settling`
ends the locks, for the coordinator and for whoever meets them. The `sweeper` finds those that nobody meets.
"""
