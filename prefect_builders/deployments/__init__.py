"""Serving and deploying: schedules, automations, work pools and the credentials block."""
