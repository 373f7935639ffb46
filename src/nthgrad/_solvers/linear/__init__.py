"""Linear systems and eigenproblems."""
