"""Declared look-ups: what an item refers to in other stores, and the answers that it gets."""
