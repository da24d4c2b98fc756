"""Some fields of an application's own documents, as the target of an enricher."""
