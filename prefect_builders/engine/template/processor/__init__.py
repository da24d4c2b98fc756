"""From a page of a template's items to a page of results. Start reading at `processor.py`."""
