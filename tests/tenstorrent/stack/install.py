"""Installs the stack into the user's cache, once. Run it with any Python 3.11 or later.

There are two releases of ttnn, because the only packaged SFPI compiler is too old for the current
release's vector-unit headers. Those kernels run on the legacy release, through `legacy/api.h`.
"""

import hashlib
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ROOT = CACHE / "meshfold-tenstorrent" / "1"
HERE = Path(__file__).resolve().parent
RELEASES = {"current": ("3.12", "0.81.1"), "legacy": ("3.10", "0.62.2")}
CHIPS = ("wormhole", "blackhole")
SFPI = ROOT / "sfpi"
READY = ROOT / "ready"
DEBIAN_PACKAGES = ("gcc", "iproute2", "libatomic1", "libgmp10", "libmpc3", "libmpfr6", "util-linux")


def python(release):
    return ROOT / release / "bin" / "python"


def packages(release):
    return ROOT / release / "lib" / f"python{RELEASES[release][0]}" / "site-packages"


def run(*command):
    subprocess.run(list(map(str, command)), check=True, timeout=900)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def write_script(path, *command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("#!/bin/sh\nexec " + " ".join(f'"{word}"' for word in command) + ' "$@"\n')
    path.chmod(0o755)


def conda_create(folder, *specification):
    if not shutil.which("micromamba"):
        sys.exit("The Tenstorrent stack comes partly from conda-forge. Install micromamba, then run this again.")
    options = ("--quiet", "--yes", "--root-prefix", ROOT / "mamba", "--channel", "conda-forge")
    run("micromamba", "create", *options, "--prefix", folder, *specification)


def install_system_packages():
    if not shutil.which("dpkg"):
        return
    missing = [name for name in DEBIAN_PACKAGES if subprocess.run(["dpkg", "-s", name], capture_output=True).returncode]
    if missing and os.geteuid():
        sys.exit(f"The Tenstorrent stack needs: sudo apt-get install {' '.join(missing)}")
    if missing:
        run("apt-get", "update", "--quiet")
        run("apt-get", "install", "--quiet", "--yes", *missing)


def find_interpreter(version):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for candidate in [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]:
        if candidate and not subprocess.run([candidate, "-c", "import ensurepip"], capture_output=True).returncode:
            return candidate
    conda_create(ROOT / f"python{version}", f"python={version}")
    return ROOT / f"python{version}" / "bin" / "python"


def repair_executable(path):
    """Packaging left a read-only segment on the last page of a writable one, which crashes the loader."""
    with path.open("r+b") as file:
        header = file.read(4096)
        is_x86_executable = header[:5] == b"\x7fELF\x02" and struct.unpack_from("<HH", header, 16) == (2, 62)
        if not is_x86_executable:
            return
        table, entry_size, entries = struct.unpack_from("<Q14xHH", header, 32)
        load, write, read = 1, 2, 4
        writable_page = None
        for entry in range(table, table + entries * entry_size, entry_size):
            kind, flags, address, size = struct.unpack_from("<II8xQ16xQ", header, entry)
            if kind != load:
                continue
            if flags == read and address >> 12 == writable_page:
                file.seek(entry + 4)
                file.write(struct.pack("<I", read | write))
            writable_page = (address + size - 1) >> 12 if flags & write else None


def install_compiler():
    if not (ROOT / "conda" / "conda-meta").is_dir():
        conda_create(ROOT / "conda", "--no-deps", "tt-metalium=0.59.0")
    shutil.rmtree(SFPI, ignore_errors=True)
    shutil.copytree(ROOT / "conda/libexec/tt-metalium/runtime/sfpi", SFPI, symlinks=True)
    for path in SFPI.rglob("*"):
        if path.is_file() and not path.is_symlink():
            repair_executable(path)


def install_release(release):
    interpreter, version = RELEASES[release]
    if not python(release).exists():
        run(find_interpreter(interpreter), "-m", "venv", ROOT / release)
    run(python(release), "-m", "pip", "install", "--quiet", "--no-compile", f"ttnn=={version}", "wolfpine==2.2")


def adapt_current():
    """Puts `compiler.py` where the current release looks for its compiler."""
    sfpi = packages("current") / "ttnn/runtime/sfpi"
    link(sfpi / "include", SFPI / "include")
    shutil.copy(HERE / "compiler.py", ROOT)
    # The old compiler rejects these even in templates that are not used. ttnn.reshape includes them.
    for name in ("core_local_mem.h", "scratchpad.h"):
        header = packages("current") / "ttnn/tt_metal/hw/inc/api" / name
        header.write_text(header.read_text().replace("static_assert(false,", "static_assert(sizeof(T) == 0,"))
    write_script(sfpi / "compiler/bin/riscv-tt-elf-g++", python("current"), "-S", ROOT / "compiler.py")
    write_script(ROOT / "serve.sh", python("current"), "-u", "$STACK_SOURCE/server.py", "current")


def adapt_legacy():
    """Makes the folder that the legacy release takes for a source tree, and one for each simulated chip."""
    wheel, home = packages("legacy") / "ttnn", ROOT / "home"
    shutil.rmtree(home, ignore_errors=True)
    link(home / "ttnn", wheel)
    link(home / "runtime/hw", wheel / "runtime/hw")
    link(home / "runtime/sfpi", SFPI)
    grids = home / "tt_metal/core_descriptors"
    shutil.copytree(wheel / "tt_metal/core_descriptors", grids)
    for part in (wheel / "tt_metal").iterdir():
        if part.name != grids.name:
            link(home / "tt_metal" / part.name, part)
    # Under a simulator it would otherwise see a grid of one or two cores.
    shutil.copy(grids / "wormhole_b0_80_arch.yaml", grids / "wormhole_b0_versim_1x1_arch.yaml")
    shutil.copy(grids / "blackhole_140_arch.yaml", grids / "blackhole_simulation_1x2_arch.yaml")
    for header in ("api.h", "stand_ins.h"):
        shutil.copy(HERE / "legacy" / header, ROOT)
    for chip in CHIPS:
        write_script(ROOT / chip / "run.sh", python("legacy"), "-u", "$STACK_SOURCE/server.py", "legacy")
        shutil.copy(packages("legacy") / "framework/sim" / chip / "soc_descriptor.yaml", ROOT / chip)
    run("gcc", "-O1", "-shared", "-fPIC", HERE / "legacy/translation.c", "-o", ROOT / "translation.so")
    # Each header of the current compute API that a kernel may include leads to api.h.
    current = packages("current") / "ttnn/tt_metal/hw/inc"
    for header in (current / "api/compute").rglob("*.h"):
        forwarder = home / header.relative_to(current)
        forwarder.parent.mkdir(parents=True, exist_ok=True)
        forwarder.write_text(f'#include "{ROOT / "api.h"}"\n')
    (home / "api/dataflow").mkdir()
    (home / "api/dataflow/dataflow_api.h").write_text("#include <dataflow_api.h>\n")


def recipe():
    """Changes with any file that the installation is made from."""
    sources = ("install.py", "compiler.py", "legacy/api.h", "legacy/stand_ins.h", "legacy/translation.c")
    return hashlib.sha256(b"".join((HERE / name).read_bytes() for name in sources)).hexdigest()


def is_ready():
    return READY.exists() and READY.read_text() == recipe()


def main():
    install_system_packages()
    if not READY.exists():
        ROOT.mkdir(parents=True, exist_ok=True)
        install_compiler()
        for release in RELEASES:
            install_release(release)
    if not is_ready():
        adapt_current()
        adapt_legacy()
        READY.write_text(recipe())


if __name__ == "__main__":
    main()
