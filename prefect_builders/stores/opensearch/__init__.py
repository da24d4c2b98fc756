"""An OpenSearch index as a sink. Only this package imports opensearchpy."""
