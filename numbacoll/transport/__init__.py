"""Moving bytes between ranks: `transfers` posts them and `waiting` waits, over shared memory or TCP."""
