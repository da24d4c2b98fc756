"""maggma's stores behind our `Store` interface."""
