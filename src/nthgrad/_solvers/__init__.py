"""Plain numerical iterations. They find numbers, and never see a derivative of the result."""
