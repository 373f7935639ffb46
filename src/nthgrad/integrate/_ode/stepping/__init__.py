"""Steps through an ODE on plain vectors. Time is measured as *progress*, which always grows."""
