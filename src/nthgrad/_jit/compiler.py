"""Compiling kernels in memory, once for each specialisation."""

import os
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nthgrad._jit.builder import Builder
from nthgrad._jit.target import Target

Spec = TypeVar("Spec", bound=Hashable)


class Kernel(NamedTuple):
    address: int
    arguments: tuple[str, ...]
    engine: Any  # Owns the machine code.


_kernels: dict[Hashable, Kernel] = {}
_lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    # A fork waits for a running compile, so that a child never inherits one half done.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compiled(write: Callable[[Builder, Spec], None], spec: Spec, target: Target) -> Kernel:
    """Return the kernel that `write(builder, spec)` describes."""
    key = (write, spec, target)
    with _lock:
        if key not in _kernels:
            builder = Builder(target)
            write(builder, spec)
            _kernels[key] = _compile(builder, f"{write.__name__}-{len(_kernels)}")
        return _kernels[key]


def _compile(builder: Builder, name: str) -> Kernel:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=builder.target.cpu, features=builder.target.features, opt=2, jit=True
    )
    module = binding.parse_assembly(builder.source())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()

    # The kernels come vectorised and unrolled as they should be.
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)

    if folder := os.environ.get("NTHGRAD_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{name}.ll").write_text(str(module))
        Path(folder, f"{name}.s").write_text(machine.emit_assembly(module.clone()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return Kernel(engine.get_function_address("kernel"), tuple(builder.arguments), engine)
