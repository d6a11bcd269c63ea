"""Starting ranks: as local processes, or on Dask and Ray."""
