"""Compiling our own Python to machine code, caching it, and linking it into this process."""
