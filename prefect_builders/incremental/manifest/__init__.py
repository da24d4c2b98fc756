"""Who a builder is among those of its target, and what its last run left on record."""
