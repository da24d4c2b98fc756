"""Helpers in a module of their own, which empty a builder's target."""


def wipe(store):
    store.remove_docs({})


class Janitor:
    def tidy(self, store):
        wipe(store)
