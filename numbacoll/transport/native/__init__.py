"""The compiled half of the transport: it runs a schedule of steps without the GIL."""
