"""A builder's documents in its target: reading their marks, writing them, and removing them."""
