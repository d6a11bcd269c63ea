"""Point-to-point messages: their protocol, the matching of sends with receives, and waiting for them."""
