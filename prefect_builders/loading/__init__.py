"""A file, notebook or spec becomes builders."""
