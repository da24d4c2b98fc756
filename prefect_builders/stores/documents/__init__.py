"""Documents and their values as MongoDB sees them: order, encoding, times and queries."""
