"""Save one of everything that users store: `python -m tests.stored.save FOLDER`.

Run it with the release that the folder is named after, on the oldest supported PyTorch.
"""

import sys
from pathlib import Path

import torch

from nthgrad import check
from tests.stored import cases


def save(folder):
    folder.mkdir()
    torch.manual_seed(0)
    torch.save(cases.public_callables(), folder / "callables.pt")
    torch.save({name: _used(*case) for name, case in cases.OBJECTS.items()}, folder / "objects.pt")

    modules, states = {}, {}
    for name, (make, draw) in cases.MODULES.items():
        modules[name], arguments = make(), draw()
        with torch.no_grad():
            for parameter in modules[name].parameters():
                parameter += torch.randn_like(parameter) / 10
            states[name] = modules[name].state_dict(), arguments, modules[name](*arguments)
    torch.save(modules, folder / "modules.pt")
    torch.save(states, folder / "state_dicts.pt")

    calls = {}
    for name, (function, shapes) in cases.KERNELS.items():
        module, arguments = cases.Program(function), tuple(map(torch.rand, shapes))
        calls[name] = arguments, module(*arguments)
        torch.export.save(_exported(module, arguments), folder / f"{name}.pt2")
    torch.save(calls, folder / "calls.pt")

    report = check.derivatives(cases.Doubled.apply, torch.rand(2, dtype=torch.float64), 1)
    report.save_json(folder / "report.json")
    report.save_reproducer(folder / "reproducer.pt")
    torch.save(report, folder / "report.pt")

    report = check.kernel(cases.short_sum, cases.whole_sum, lambda n=5: torch.randn(2, n).half())
    report.save_json(folder / "kernel-report.json")
    report.save_reproducer(folder / "kernel-reproducer.pt")
    torch.save(report, folder / "kernel-report.pt")


def _used(make, use):
    return (made := make()), use(made)


def _exported(module, arguments):
    from torch.fx.experimental.proxy_tensor import make_fx

    program = torch.export.export(make_fx(module)(*arguments), arguments)
    for node in program.graph.nodes:  # These are long, and name the files that were traced.
        for key in ("stack_trace", "from_node", "nn_module_stack", "torch_fn"):
            node.meta.pop(key, None)
    return program


if __name__ == "__main__":
    save(Path(sys.argv[1]))
