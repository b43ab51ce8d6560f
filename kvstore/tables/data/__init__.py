"""Values, definitions, and their forms as keys and records. No I/O."""
