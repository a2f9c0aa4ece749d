"""The structs match the header that jaxlib ships, and with another FFI XLA's loops take over."""

import ctypes
import shutil
import subprocess

import jax
import pytest

import jaxcompact
from jaxcompact._backends.simd import runtime
from jaxcompact._backends.simd.runtime import abi
from jaxcompact._core.options import Options, current_options
from tests.support.choices import backends_of
from tests.support.reference import assert_same, flat_indices, random_mask

pytestmark = pytest.mark.simd

# The header's name for `Extension` depends on the version, so it is checked as a part of another.
STRUCTS = [
    struct
    for struct in vars(abi).values()
    if isinstance(struct, type) and issubclass(struct, ctypes.Structure)
    if struct is not abi.Extension
]
CONSTANTS = {
    "XLA_FFI_Extension_Metadata": abi.METADATA_EXTENSION,
    "XLA_FFI_Error_Code_RESOURCE_EXHAUSTED": abi.RESOURCE_EXHAUSTED,
    "XLA_FFI_Error_Code_FAILED_PRECONDITION": abi.FAILED_PRECONDITION,
    "XLA_FFI_API_MAJOR": abi.installed_version()[0],
    "XLA_FFI_API_MINOR": abi.installed_version()[1],
}


def fields(struct, path="", offset=0):
    """Yields the path, the offset and the size of each field that is in use."""
    for name, kind in struct._fields_:
        start = offset + getattr(struct, name).offset
        if issubclass(kind, ctypes.Structure):
            yield from fields(kind, f"{path}{name}.", start)
        elif not name.startswith("_"):
            yield path + name, start, ctypes.sizeof(kind)


def claims(struct):
    name = f"XLA_FFI_{struct.__name__.removeprefix('Ffi')}"
    for path, offset, size in fields(struct):
        yield f"offsetof({name}, {path}) == {offset}"
        yield f"sizeof((({name}*)0)->{path}) == {size}"
    if name.endswith("_Args") and struct is not abi.Args:  # XLA refuses one that is too short.
        yield f"{name}_STRUCT_SIZE <= {ctypes.sizeof(struct)}"


def compiler_errors(conditions):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    lines = [f'_Static_assert({condition}, "{condition}");' for condition in conditions]
    command = ["cc", "-fsyntax-only", "-w", "-include", abi.header(), "-x", "c", "-"]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stderr


def test_offsets_sizes_and_constants():
    conditions = [claim for struct in STRUCTS for claim in claims(struct)]
    conditions += [f"{name} == {value}" for name, value in CONSTANTS.items()]
    assert len(conditions) > 100 and compiler_errors(conditions) == ""


def test_a_planted_offset_is_caught():
    class Buffer(ctypes.Structure):
        _fields_ = (("struct_size", ctypes.c_size_t), ("data", ctypes.c_void_p))

    assert "offsetof(XLA_FFI_Buffer, data) == 8" in compiler_errors(claims(Buffer))


def backends_that_find_a_mask(simd=True):
    """It also checks the indices."""
    mask = random_mask(9001, 0.5)
    with jax.default_device(jax.devices("cpu")[0]), current_options(Options(simd=simd)):
        assert_same(jaxcompact.flatnonzero(mask, size=99), flat_indices(mask, 99))
        return backends_of(jaxcompact.findall, mask)


@pytest.mark.parametrize(
    "ours, installed, cause",
    [
        (abi.VERSION, (0, 2), "it has version 0.2"),
        (abi.VERSION, (1, 3), "it has version 1.3"),
        ((0, 99), (0, 100), "API version"),  # XLA itself refuses this one.
    ],
)
@pytest.mark.usefixtures("native_loops")
def test_another_version_warns_once_and_falls_back(
    a_new_process, monkeypatch, ours, installed, cause
):
    monkeypatch.setattr(abi, "VERSION", ours)
    monkeypatch.setattr(abi, "installed_version", lambda: installed)
    with pytest.warns(RuntimeWarning, match=f"XLA's FFI.*{cause}.*Upgrade jaxcompact") as caught:
        assert backends_that_find_a_mask(simd=None) == {"cpu"}
    assert len(caught) == 1
    with pytest.raises(ImportError, match=cause):
        backends_that_find_a_mask(simd=True)


def test_it_needs_neither_the_header_nor_pythons_constant(a_new_process, monkeypatch, tmp_path):
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    assert backends_that_find_a_mask() == {"simd"}


def test_a_second_import_takes_another_name(a_new_process):
    jax.devices("cpu")  # Before that, JAX would only queue the handlers.
    assert runtime.Library(None).name != runtime.Library(None).name
    assert backends_that_find_a_mask() == {"simd"}
