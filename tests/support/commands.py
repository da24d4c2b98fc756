"""A record of what a pymongo client sends."""

from pymongo.monitoring import CommandListener


class Commands(CommandListener):
    def __init__(self):
        self.sent = []

    def named(self, name):
        return [command for command in self.sent if next(iter(command)) == name]

    def started(self, event):
        self.sent.append(event.command)

    def succeeded(self, event):
        pass

    failed = succeeded
