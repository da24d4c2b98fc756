"""Loading a builder file, and serving or deploying what it holds."""
