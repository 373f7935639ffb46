"""Jumps and kinks in a user's function: seeing them, holding them, and finding their places."""
