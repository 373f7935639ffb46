"""The `nthgrad` command."""

from nthgrad.cli._app import app

__all__ = ["app"]
