"""Long sequences cut over ranks: segment parallelism (sep) and context parallelism (cp)."""
