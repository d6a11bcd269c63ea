"""Fused elementwise math."""
