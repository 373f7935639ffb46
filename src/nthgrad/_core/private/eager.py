"""Running compiled functions as their plain Python, which a watch can see and differentiate."""

import sys
import threading
from typing import Any

_lock = threading.Lock()
_depth = 0
_previous: Any = None


class uncompiled:
    """Within this block, `torch.compile` does nothing. All threads share that switch."""

    def __enter__(self) -> None:
        global _depth, _previous
        self._frames = frames = sys.modules.get("torch._dynamo.eval_frame")
        if frames is None or not hasattr(frames, "DynamoStance"):  # Then nothing is compiled.
            self._frames = None
            return
        with _lock:
            if not _depth:
                _previous = frames._stance
                vars(frames)["_stance"] = frames.DynamoStance("force_eager")
            _depth += 1

    def __exit__(self, *_: object) -> None:
        global _depth
        if self._frames is not None:
            with _lock:
                _depth -= 1
                if not _depth:
                    vars(self._frames)["_stance"] = _previous
