"""Keeping builders current: each one runs again, with warm workers, whenever its inputs change."""
