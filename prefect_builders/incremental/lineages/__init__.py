"""How items derive from source documents, with one lineage for each kind of template."""
