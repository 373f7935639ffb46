"""Forward-only samplers from other libraries, each with its input prepared beforehand."""

import cv2
import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

from benchmarks.measure import Job


def onnx_runtime(image: Tensor, grid: Tensor, mode: str) -> Job:
    feeds = {"image": image.contiguous().numpy(), "grid": grid.numpy()}
    node = helper.make_node("GridSample", [*feeds], ["out"], mode=mode.removeprefix("bi"))
    inputs = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in feeds.items()
    ]
    output = helper.make_tensor_value_info("out", TensorProto.FLOAT, None)
    model = helper.make_model(
        helper.make_graph([node], "sample", inputs, [output]),
        opset_imports=[helper.make_opsetid("", 20)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feeds)


def opencv(image: Tensor, grid: Tensor, mode: str) -> Job:
    """Remap with interleaved channels, or plane by plane for many contiguous channels."""
    cv2.setNumThreads(torch.get_num_threads())
    height, width = image.shape[2:]
    pixels = ((grid + 1) * torch.tensor([width, height]) - 1) / 2
    if image.shape[1] <= 4 or not image.is_contiguous():
        image = image.movedim(1, -1)[:, None]
    planes, maps = np.ascontiguousarray(image), pixels.numpy()
    flag = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}[mode]
    return lambda: [
        cv2.remap(plane, positions, None, flag, borderMode=cv2.BORDER_CONSTANT)
        for entry, positions in zip(planes, maps, strict=True)
        for plane in entry
    ]
