"""Initial value problems: their arguments, their switches and their derivatives."""
