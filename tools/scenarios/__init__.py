"""What `tools/chaos` plays."""
