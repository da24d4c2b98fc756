"""A folder of Parquet files as a sink. Only this package imports pyarrow."""
