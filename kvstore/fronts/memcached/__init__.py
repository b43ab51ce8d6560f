"""The Memcached protocol, as a front over the service.

`text`, `meta` and `binary` turn bytes into `commands`, and their outcomes into bytes, without I/O. The
`backend` runs one command, and a `connection` keeps a client's commands in order.
"""
