"""Calling the operator under test, without disturbing it or its inputs."""
