"""The control thread: the wire, liveness, the diagnosis of stalls, and agreement on membership."""
