"""DynamoDB's JSON protocol, version 2012-08-10, as `POST /` on the HTTP port.

`route` checks the signature and finds the operation. `items`, `queries`, `batches` and `tables` each declare
some operations, as the struct of a request and the function that serves it.
"""
