"""The entry points into the engine: a method's arguments bind to steps, which run as one transaction."""
