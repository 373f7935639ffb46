"""Compiling kernels, once for each specialisation, and loading them into the process."""

import os
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import llvmlite
from llvmlite import binding

from nthgrad._jit.llvm import cache
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.target import Target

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
            _kernels[key] = _kernel(builder, f"{write.__name__}-{len(_kernels)}")
        return _kernels[key]


def unkept(builder: Builder, name: str) -> Kernel:
    """Compile a long kernel, with only a few quick passes. Its code is freed with the result."""
    with _lock:
        return _kernel(builder, name, is_quick=True)


def _kernel(builder: Builder, name: str, is_quick: bool = False) -> Kernel:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    source, target = builder.source(), builder.target
    key, dump = _key(source, target), os.environ.get("NTHGRAD_DUMP")
    code = None if dump else cache.load(key)
    if code is None:
        code = _compile(source, target, Path(dump, name) if dump else None, is_quick)
        cache.store(key, code)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    # Asking for an address links the code and makes it executable.
    return Kernel(engine.get_function_address("kernel"), tuple(builder.arguments), engine)


def _key(source: str, target: Target) -> str:
    """Name everything that the machine code depends on.

    No Python file is read, since it may have been edited after its import. The kernel's LLVM code
    stands for whatever wrote it, and the bytecode of the two functions below for LLVM's settings.
    """
    steps = _machine.__code__, _compile.__code__
    settings = [(step.co_code, step.co_consts, step.co_names) for step in steps]
    llvm = llvmlite.__version__, binding.llvm_version_info, binding.get_process_triple()
    return cache.key_for(source, tuple(target), llvm, settings)


def _machine(target: Target) -> Any:
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


def _compile(source: str, target: Target, dump: Path | None, is_quick: bool = False) -> bytes:
    """Return an object file. `dump` is where to save its LLVM code and assembly, less a suffix."""
    machine = _machine(target)
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()

    # The kernels come vectorised and unrolled as they should be.
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = binding.create_pass_builder(machine, options)
    manager = (
        binding.create_new_module_pass_manager() if is_quick else passes.getModulePassManager()
    )
    if is_quick:
        manager.add_always_inliner_pass()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
        manager.add_instruction_combine_pass()
    manager.run(module, passes)

    if dump:
        dump.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{dump}.ll").write_text(str(module))
        Path(f"{dump}.s").write_text(machine.emit_assembly(module.clone()))
    return bytes(machine.emit_object(module))
