"""What a template's own code reads beside its items: stores, files and the clock.

A template compares its items with its target, so any other input could make a result stale unseen.
`tracking.py` adds such inputs to the fingerprint before a run. `guard.py` observes the code while
it runs: it notes each file that is read, and stops any read of a store that the fingerprint does
not cover. `clock.py` finds readings of the clock in the source code.
"""
