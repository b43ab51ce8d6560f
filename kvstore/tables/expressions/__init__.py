"""DynamoDB's five expression languages. Each is parsed into a `tree`, which is evaluated without I/O."""
