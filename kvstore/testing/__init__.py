"""A real store for an application's own tests. Under pytest, ask for `kvstore_client` or `kvstore_url`."""

from kvstore.testing.clusters import Cluster, cluster

__all__ = ["Cluster", "cluster"]
