"""Puts the devagent binary into the wheel, and tags the wheel for the systems that can run it.

DEVAGENT_WHEEL_BINARY names a binary to use. Without it, cargo builds one, in the profile that
DEVAGENT_WHEEL_PROFILE names or else in `release`.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CHECKOUT = Path(__file__).resolve().parents[2]
ARCHITECTURES = {21: "ppc64le", 62: "x86_64", 183: "aarch64"}  # by ELF's e_machine
OLDEST_GLIBC = 28  # RHEL 8's


class BinaryHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        binary = Path(os.environ.get("DEVAGENT_WHEEL_BINARY") or compile_binary()).resolve()
        build_data["shared_scripts"][str(binary)] = "devagent"
        build_data["extra_metadata"][str(CHECKOUT / "LICENSE")] = "LICENSE"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag(binary)}"


def compile_binary() -> str:
    if not shutil.which("cargo"):
        raise RuntimeError("building devagent from its source needs Rust; install that, or install a wheel")

    profile = os.environ.get("DEVAGENT_WHEEL_PROFILE") or "release"
    options = ["--locked", "--bin=devagent", f"--profile={profile}", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(["cargo", "build", *options], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout
    executables = (json.loads(line).get("executable") for line in messages.splitlines())
    return str(next(filter(None, executables)))


def platform_tag(binary: Path) -> str:
    """The binary links only to glibc and libgcc_s, so the newest symbol that it needs decides."""
    content = binary.read_bytes()
    architecture = ARCHITECTURES.get(int.from_bytes(content[18:20], "little"))
    if not content.startswith(b"\x7fELF") or architecture is None:
        raise RuntimeError(f"{binary} is no Linux binary for {', '.join(ARCHITECTURES.values())}")

    needed = [int(minor) for minor in re.findall(rb"\0GLIBC_2\.(\d+)", content)]
    if not needed:
        return f"linux_{architecture}"
    return f"manylinux_2_{max(OLDEST_GLIBC, *needed)}_{architecture}"
