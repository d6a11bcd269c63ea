"""Arguments come in here: each is checked once, and described by pointer, shape, strides and dtype."""
