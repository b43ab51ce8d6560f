"""Snapshots of the whole cluster.

`taking` leads the protocol. On each member, `pausing` holds back replies, `drafts` makes the checkpoint, and
`merging` makes it equal to the others'. `reading` then needs only one keeper of each arc.
"""
