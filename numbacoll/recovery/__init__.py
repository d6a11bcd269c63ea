"""`elastic`: a loop of steps that goes on through deaths, takes newcomers in, and keeps checkpoints."""
