"""Looking into a builder without writing: its status, one key, and what it would build."""
