"""Pages of keys, each as fresh as a strict read at a majority.

`by_key` sorts them, with the index. `by_ring` needs none, and reads all records. `pages` chooses between the
two.
"""
