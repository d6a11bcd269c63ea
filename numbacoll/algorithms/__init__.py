"""The engine: the check, each collective, and messages, as compiled functions of raw memory."""
