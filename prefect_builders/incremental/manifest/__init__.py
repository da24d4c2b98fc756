"""Who a builder is among those of its target, and what its last run left on record.

`record.py` has the stored record, and `identity.py` has the builder as it is now. `ownership.py`
matches the two at the start of each run.
"""
