"""Fused elementwise math, and copies of many arrays at once."""
