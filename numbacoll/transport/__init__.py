"""Move bytes through shared memory and TCP, wait, and notice a dead peer."""
