"""A node's durable state: records, hints and small named values, on one ordered key-value disk."""
