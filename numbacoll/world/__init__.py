"""How worlds come to be: `init`, the launchers' variables, `split` and `shrink`."""
