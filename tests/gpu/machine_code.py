"""Build the Triton kernels' machine code, with no GPU, and print what each one uses as JSON.

    python -m tests.gpu.machine_code 90

It must run without TRITON_INTERPRET, so the tests start it as a process of its own.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import nthgrad
from nthgrad._core import backends
from nthgrad._jit.triton.launch import OPTIONS, Launch
from nthgrad.deformable._attention import triton as attention
from tests.deformable import attention_cases
from tests.derivatives import as_tuple
from tests.gpu import cases


def build(launch, tensors, architecture):
    function, pointers, _ = launch.kernel
    types = [mangle_type(tensors[name]) for name in pointers]
    types += [parameter.annotation_type for parameter in function.params[len(pointers) :]]
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(pointers))}
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), attrs=aligned)
    kernel = triton.compile(source, GPUTarget("cuda", architecture, 32), OPTIONS)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    loads = re.findall(r"ld\.global(?:\.v(\d))?\.[bfu](\d+)", ptx)
    return {
        "outputs": [name.removeprefix("result ") for name in pointers if name.startswith("result")],
        "registers": registers,
        "spilled bytes": stack,
        "widest load": max(int(lanes or 1) * int(bits) for lanes, bits in loads),
        "fused multiply-adds": len(re.findall(r"\bfma\.", ptx)),
        "approximate divisions": len(re.findall(r"\bdiv\.(full|approx)", ptx)),
    }


def main(architecture):
    def run(name, ours, arguments, order=1):
        built = report[name] = {}

        def record(launch, tensors):
            if id(launch.kernel) not in built:
                built[id(launch.kernel)] = build(launch, tensors, architecture)

        Launch.__call__ = record
        leaves = [argument.requires_grad_() for argument in arguments]
        outputs = as_tuple(ours(*leaves))
        for _ in range(order):
            seeds = [torch.ones_like(output) for output in outputs]
            outputs = torch.autograd.grad(outputs, leaves, seeds, create_graph=True)[1:2]

    report = {}
    backends.resolve = lambda *_: "triton"
    for name in cases.CASES:
        ours, _, arguments = cases.make(name)
        run(name, ours, arguments, 2 if name in ("bilinear", "attention", "softplus") else 1)
    attention._stays_on_device = lambda _: True
    value, *points = (tensor.float() for tensor in attention_cases.inputs())
    levels = torch.tensor(attention_cases.LEVELS), torch.tensor([0, 35, 47])
    run(
        "levels on the device",
        lambda v, *p: nthgrad.ms_deform_attn(v, levels[0], *p, level_start_index=levels[1]),
        (value, *points),
        0,
    )
    wide = torch.empty_strided((2, 1, 4, 4), (2**32, 1, 4, 1), dtype=torch.float16)
    run("64-bit offsets", nthgrad.grid_sample, (wide, torch.zeros(2, 1, 1, 2)), 0)
    torch.use_deterministic_algorithms(True)
    for name in ("bilinear", "nearest", "attention"):
        ours, _, arguments = cases.make(name)
        run(f"{name}, deterministic", ours, arguments)
    print(json.dumps({name: [*kernels.values()] for name, kernels in report.items()}, indent=1))


if __name__ == "__main__":
    main(int(sys.argv[1]))
