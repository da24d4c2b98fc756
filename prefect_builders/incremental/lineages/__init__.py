"""The ways in which items derive from source documents, one for each kind of template."""
