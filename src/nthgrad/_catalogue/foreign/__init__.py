"""Other people's Functions, custom operators and checkpoints, at any order and in both modes."""
