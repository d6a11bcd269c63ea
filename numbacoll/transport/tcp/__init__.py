"""TCP, between ranks that share no memory."""
