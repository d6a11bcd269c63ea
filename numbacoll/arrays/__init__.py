"""Arrays as Python code sees them: their devices, layouts, dtypes and libraries."""
