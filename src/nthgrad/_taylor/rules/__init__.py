"""Each operator's result as a jet. A rule takes the operator, and then its arguments."""
