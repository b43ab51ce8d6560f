"""What a record, a context, a grant and a failure are. Nothing here does I/O."""
