"""The back end of `torch.distributed`. The package `numbacoll_torch` registers it."""
