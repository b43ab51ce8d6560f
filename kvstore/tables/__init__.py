"""DynamoDB's data model on the store's own keys. Nothing here knows HTTP.

`data` and `expressions` are pure, and so is `item_change`, the atomic operation that every write becomes.
The `catalog` has the definitions. `writes`, `reads` and `transactions` serve requests, and `upkeep` runs the
work in the background.
"""
