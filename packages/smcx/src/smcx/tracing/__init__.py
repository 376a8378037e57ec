"""From the user's callbacks to compiled code: precision, tracing, checks and caching."""
