"""`python -m nthgrad`."""

from nthgrad.cli import app

if __name__ == "__main__":
    app(prog_name="nthgrad")
