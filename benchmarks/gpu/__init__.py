import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "src"))  # It runs from a bare checkout.
