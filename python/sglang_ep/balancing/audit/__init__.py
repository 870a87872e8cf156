"""The audit: while a server serves, it proves that every route meets the expert that it chose."""
