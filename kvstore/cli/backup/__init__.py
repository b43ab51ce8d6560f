"""`export` and `import`, and the files that they write and read."""
