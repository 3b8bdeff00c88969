"""Model name resolution, loading, saving, metadata and intermediate outputs."""
