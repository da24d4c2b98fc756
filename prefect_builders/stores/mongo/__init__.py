"""The store for a collection on a MongoDB server."""
