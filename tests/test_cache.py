"""Compiled kernels on disk: when they are loaded, and when they must not be."""

import importlib
import multiprocessing
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import llvmlite
import pytest
import torch
from llvmlite import binding
from torch.utils.data import DataLoader
from typer.testing import CliRunner

from nthgrad._jit.llvm import cache, compiler
from nthgrad._jit.llvm.launch import Launch
from nthgrad._jit.llvm.target import host
from nthgrad._jit.numbers import F32
from nthgrad.cli import app

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the cache is off there")


def write_number(builder, number):
    builder.pointer("out", F32).store(builder.constant(number, F32))


def run(number=1, write=write_number, target=None):
    """Return what the kernel stores, having forgotten it as a new process would."""
    compiler._kernels.clear()
    kernel, out = compiler.compiled(write, number, target or host()), torch.zeros(())
    Launch(kernel, {}, 1, 1).by_place(["out"])([out])
    return out.item()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NTHGRAD_CACHE", str(tmp_path / "above" / "cache"))
    monkeypatch.delenv("NTHGRAD_DUMP", raising=False)
    monkeypatch.setattr(compiler, "_kernels", {})  # The real one keeps other tests' code alive.
    return tmp_path / "above" / "cache"


@pytest.fixture
def compiles(folder, monkeypatch):
    """A list that grows with each compilation."""
    calls, emit = [], binding.TargetMachine.emit_object
    monkeypatch.setattr(
        binding.TargetMachine, "emit_object", lambda *a: calls.append(1) or emit(*a)
    )
    return calls


@pytest.fixture
def entry(folder, compiles):
    """The file of the kernel that stores 1."""
    run()
    compiles.clear()
    (path,) = folder.iterdir()
    return path


def info():
    lines = CliRunner().invoke(app, ["info"]).output.splitlines()
    return dict(line.split(maxsplit=1) for line in lines)["cache"]


def test_a_later_process_compiles_nothing(folder):
    program = """
import sys, torch, nthgrad, llvmlite.binding
if sys.argv[1] == "later":
    del llvmlite.binding.TargetMachine.emit_object
image = torch.tensor([[[2.0, 4.0]]], requires_grad=True)
output = nthgrad.grid_sample(image, torch.tensor([[[0.25]]]))
print(output.item(), *torch.autograd.grad(output, image)[0].flatten().tolist())
"""
    environment = os.environ | {"PYTHONPATH": str(Path(compiler.__file__).parents[2])}
    for turn in ("first", "later"):
        output = subprocess.check_output([sys.executable, "-c", program, turn], env=environment)
        assert output == b"3.5 0.25 0.75\n"


def test_the_tests_have_a_cache_of_their_own():
    assert Path(os.environ["NTHGRAD_CACHE"]).parent == Path(tempfile.gettempdir())


@pytest.fixture
def home(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_default_is_the_users_cache_folder(home, compiles, monkeypatch):
    monkeypatch.delenv("NTHGRAD_CACHE")
    assert (run(), run(), len(compiles)) == (1, 1, 1)
    above = "Library/Caches" if sys.platform == "darwin" else ".cache"
    assert [path.parent for path in home.rglob("*.kernel")] == [home / above / "nthgrad"]


def test_an_empty_value_turns_it_off(home, compiles, monkeypatch):
    monkeypatch.setenv("NTHGRAD_CACHE", "")
    assert (run(), run(), len(compiles)) == (1, 1, 2)
    assert [*home.iterdir()] == []
    assert info() == "off (NTHGRAD_CACHE is empty)"


def test_a_user_without_a_home_has_none(home, compiles, monkeypatch):
    monkeypatch.delenv("NTHGRAD_CACHE")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert run() == 1
    assert [*home.iterdir()] == []


def test_a_file_edited_while_its_old_code_runs(compiles, tmp_path, monkeypatch):
    text = "from nthgrad._jit.numbers import F32\nN = {}\n"
    text += "def write(b, _): b.pointer('out', F32).store(b.constant(N, F32))"
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_kernel.py").write_text(text.format(2))
    module = importlib.import_module("edited_kernel")
    (tmp_path / "edited_kernel.py").write_text(text.format(30))
    assert run(write=module.write) == 2
    assert run(write=importlib.reload(module).write) == 30
    assert (run(write=module.write), len(compiles)) == (30, 2)


def test_functions_of_one_name_are_told_apart(folder):
    writers = [lambda builder, _, n=n: write_number(builder, n) for n in (4, 5)]
    assert [run(write=write) for write in writers] == [4, 5]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (llvmlite, "__version__", "0.1.0"),
        (binding, "llvm_version_info", (1, 0, 0)),
        (compiler, "_machine", lambda target, old=compiler._machine: old(target)),
    ],
)
def test_another_compiler_has_its_own_entry(entry, compiles, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    assert (run(), len(compiles)) == (1, 1)


@pytest.mark.parametrize("change", [{"cpu": "generic"}, {"features": ""}, {"vector_bits": 64}])
def test_another_processor_has_its_own_entry(entry, compiles, change):
    assert (run(), len(compiles)) == (1, 0)
    assert (run(target=host()._replace(**change)), len(compiles)) == (1, 1)


def test_only_the_user_has_access(folder):
    previous = os.umask(0)
    try:
        run()
    finally:
        os.umask(previous)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_left_alone(folder, entry, compiles, mode):
    folder.chmod(mode)
    assert (run(), run(2), len(compiles)) == (1, 2, 2)
    assert ([*folder.iterdir()], stat.S_IMODE(folder.stat().st_mode)) == ([entry], mode)
    assert info() == f"off (another user owns or can write {folder})"


def test_another_users_folder_is_left_alone(folder, entry, compiles, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert (run(), run(2), len(compiles)) == (1, 2, 2)
    assert [*folder.iterdir()] == [entry]


def test_another_users_entry_is_not_loaded(entry, compiles, monkeypatch):
    def foreign(descriptor, fstat=os.fstat):
        status = fstat(descriptor)
        return os.stat_result((*status[:4], status.st_uid + 1, *status[5:]))

    monkeypatch.setattr(os, "fstat", foreign)
    assert (run(), len(compiles)) == (1, 1)


def put_another_kernel(entry):
    run(2)
    (other,) = set(entry.parent.iterdir()) - {entry}
    other.replace(entry)


def flip_a_bit(entry):
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes(data)


DAMAGE = {
    "empty": lambda entry: os.truncate(entry, 0),
    "cut short": lambda entry: os.truncate(entry, 200),
    "one bit": flip_a_bit,
    "another kernel": put_another_kernel,
    "the group can write": lambda entry: entry.chmod(0o620),
    "anyone can write": lambda entry: entry.chmod(0o602),
    "a link": lambda entry: entry.symlink_to(entry.rename(entry.with_name("moved"))),
    "a pipe": lambda entry: entry.unlink() or os.mkfifo(entry, 0o600),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_replaced(entry, compiles, damage):
    damage(entry)
    compiles.clear()
    assert (run(), len(compiles)) == (1, 1)
    assert (run(), len(compiles)) == (1, 1)


def test_the_least_recently_used_go_and_other_files_stay(folder, entry, compiles, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", int(2.5 * entry.stat().st_size))
    others = [folder / name for name in ("notes.txt", "a.kernel", f"{entry.name}.backup")]
    abandoned = folder / f"{entry.name}.x1.part"
    folder.chmod(0o755)
    run(2)
    for path in (*others, abandoned):
        path.write_bytes(bytes(cache.MOST_BYTES))
    for path in folder.iterdir():
        os.utime(path, (1, 1 if path == entry else 2))
    run(1)  # The oldest becomes the latest.
    run(3)
    kept = set(folder.iterdir()) - set(others)
    assert sum(path.stat().st_size for path in kept) <= cache.MOST_BYTES
    compiles.clear()
    assert (run(1), run(3), len(kept), len(compiles)) == (1, 3, 2, 0)
    assert all(path.exists() for path in others)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755


def test_a_folder_that_cannot_be_made(folder, compiles):
    folder.parent.write_text("a file")
    assert (run(), run(), len(compiles)) == (1, 1, 2)
    assert "Not a directory" in info()


@pytest.mark.parametrize("step", ["tempfile.mkstemp", "os.replace"])
def test_a_folder_that_cannot_be_written_still_serves(folder, entry, compiles, monkeypatch, step):
    def refuse(*_):  # Permissions would not stop root.
        raise OSError("Read-only file system")

    monkeypatch.setattr(step, refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert (run(1), run(2), len(compiles)) == (1, 2, 1)
    assert [*folder.iterdir()] == [entry]


@pytest.mark.parametrize("most", [cache.MOST_BYTES, 4000])
def test_processes_fill_it_at_once(folder, compiles, monkeypatch, most):
    monkeypatch.setattr(cache, "MOST_BYTES", most)
    context, numbers = multiprocessing.get_context("fork"), list(range(12))
    barrier = context.Barrier(4, timeout=120)

    def fill():
        for number in numbers:
            barrier.wait()
            assert run(number) == number

    workers = [context.Process(target=fill) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}
    assert sum(path.stat().st_size for path in folder.iterdir()) <= most
    assert [run(number) for number in numbers] == numbers
    assert bool(compiles) == (most == 4000)


def test_data_loader_workers_compile_in_the_first_epoch_only(compiles):
    loader = DataLoader(
        [6, 7],
        batch_size=None,
        num_workers=1,
        collate_fn=lambda number: [run(number), len(compiles)],
        multiprocessing_context="fork",
    )
    assert [*loader, *loader] == [[6, 1], [7, 2], [6, 0], [7, 0]]


def test_a_cached_kernel_is_still_dumped(entry, tmp_path, monkeypatch):
    monkeypatch.setenv("NTHGRAD_DUMP", str(tmp_path / "dump"))
    assert run() == 1
    assert "store float 1.0" in (tmp_path / "dump" / "write_number-0.ll").read_text()
    assert "kernel:" in (tmp_path / "dump" / "write_number-0.s").read_text()


def test_info_shows_it(folder):
    assert info() == f"{folder} (kernels: 0, 0.0 of 64 MiB)"
    assert not folder.exists()
    run()
    assert info() == f"{folder} (kernels: 1, 0.0 of 64 MiB)"
