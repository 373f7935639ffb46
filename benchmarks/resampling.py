"""Resampling a volume, beside SciPy, SimpleITK and PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.ndimage
import SimpleITK as sitk
import torch
import torch.nn.functional as F

import nthgrad
from benchmarks.measure import Job, best_times, milliseconds, print_table, ratio, require_agreement
from nthgrad import ndimage
from tests.memory import peak_bytes

_OLD, _NEW = (96, 160, 160), (160, 224, 224)


def _by_itk(volume: Any, size: tuple[int, ...], matrix: Any, offset: Any) -> Job:
    """Its axes run the other way. It leaves half a voxel more at the faces, so only time counts."""
    image, transform = sitk.GetImageFromArray(volume), sitk.AffineTransform(3)
    transform.SetMatrix(matrix[::-1, ::-1].flatten().tolist())
    transform.SetTranslation(offset[::-1].tolist())
    return lambda: sitk.Resample(image, size[::-1], transform, sitk.sitkBSpline)


def _workloads() -> dict[str, tuple[Job, dict[str, Job]]]:
    volume = torch.randn(_OLD)
    array, batch, zoom = volume.numpy(), volume[None, None], np.divide(_NEW, _OLD)
    cos, sin = math.cos(math.radians(17)), math.sin(math.radians(17))
    turn = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ np.array(
        [[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]
    )
    offset, labels = (
        (np.eye(3) - turn) @ np.array(_OLD) / 2,
        (nthgrad.resize(torch.rand(1, 1, 4, 5, 5), _OLD) * 20).byte(),
    )
    a, b, c = (ndimage.zoom(torch.eye(n), (m / n, 1)) for n, m in zip(_OLD, _NEW, strict=True))
    return {
        "cubic zoom": (
            lambda: ndimage.zoom(volume, zoom),
            {
                "SciPy": lambda: scipy.ndimage.zoom(array, zoom),
                "SimpleITK": _by_itk(array, _NEW, np.diag(1 / zoom), 0 * offset),
                "three dense matrices": lambda: (a @ (b @ volume @ c.T).flatten(1)).view(_NEW),
            },
        ),
        "linear resize": (
            lambda: nthgrad.resize(batch, _NEW),
            {"F.interpolate": lambda: F.interpolate(batch, _NEW, mode="trilinear")},
        ),
        "cubic spline_filter": (
            lambda: ndimage.spline_filter(volume, output=np.float32),
            {"SciPy": lambda: scipy.ndimage.spline_filter(array, output=np.float32)},
        ),
        "cubic affine_transform": (
            lambda: ndimage.affine_transform(volume, turn, offset),
            {
                "SciPy": lambda: scipy.ndimage.affine_transform(array, turn, offset),
                "SimpleITK": _by_itk(array, _OLD, turn, offset),
            },
        ),
        "resize of 20 labels": (
            lambda: nthgrad.resize(labels, _NEW, labels=True),
            {
                "F.interpolate, one-hot": (
                    lambda: F.interpolate(
                        F.one_hot(labels[:, 0].long()).movedim(-1, 1).float(),
                        _NEW,
                        mode="trilinear",
                    ).argmax(1)
                )
            },
        ),
    }


def run(wanted: Callable[[str], bool]) -> None:
    if not wanted("resampling a volume"):
        return
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
    rows = []
    for name, (ours, peers) in _workloads().items():
        result, (mine,) = ours(), best_times({name: ours}, rounds=3).values()
        memory = ratio(peak_bytes(ours) / (result.nbytes + math.prod(_OLD) * result.element_size()))
        for peer, theirs in peers.items():
            if peer != "SimpleITK":
                require_agreement([result.float()], [torch.as_tensor(theirs()).float()])
            (other,) = best_times({peer: theirs}, rounds=1).values()
            rows.append([name, milliseconds(mine), memory, peer, ratio(other / mine)])
    print_table(
        "Resampling", ["workload", "ms", "peak ÷ (input + result)", "peer", "× faster"], rows
    )
