"""What is stale: what each target document was built from, compared with its sources now."""
