"""An elastic job's checkpoints: their files, the directory that holds them, and writing them in the
background.
"""
