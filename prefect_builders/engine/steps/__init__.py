"""A run as three calls that share nothing but the ledger: `prechunk`, `process`, `finalize`."""
