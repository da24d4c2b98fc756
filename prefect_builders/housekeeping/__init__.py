"""Removing what builders have stored: `prune` trims records, and `retire` removes a builder."""
