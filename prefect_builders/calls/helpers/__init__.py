"""`@cached`, which keeps the results of a helper function. Start reading at `decorator.py`."""
