"""ODEs in a kernel, where each vector lane takes steps of its own."""
