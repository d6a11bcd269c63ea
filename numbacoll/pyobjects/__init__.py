"""All compiled code that reads or makes Python objects: arguments, results and the arena that holds them."""
