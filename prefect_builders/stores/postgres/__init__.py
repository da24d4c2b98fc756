"""PostgreSQL as a sink and as a source. Only this package imports psycopg."""
