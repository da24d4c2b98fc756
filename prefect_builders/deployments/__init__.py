"""Serving and deploying: schedules, automations, work pools and the credentials block.

`serve.py` and `deploy.py` are the entry points. Both check the user's file with `loaded.py`, and
then tell Prefect through `registration.py`. Each run starts in `entrypoint.py`.
"""
