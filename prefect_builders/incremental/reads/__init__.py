"""What a template's own code reads beside its items: stores, files and the clock."""
