"""Compiles CUDA C to PTX for scripts/kernels: `compile.py LIBNVRTC SOURCE` prints it."""

import ctypes
import hashlib
import re
import sys
from pathlib import Path

# A fused multiply-add rounds once where the CPU's kernels round twice.
OPTIONS = [b"--gpu-architecture=compute_70", b"--fmad=false", b"--std=c++17"]

# A driver refuses PTX that claims a newer version than its own. The kernels need nothing newer than
# this one, which is CUDA 11.0's, and ptxas checks that.
PTX_VERSION = "7.0"


def fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, text)
    return text.value.decode()


def main() -> None:
    nvrtc = ctypes.CDLL(sys.argv[1])
    source = Path(sys.argv[2]).read_bytes()
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options) != 0:
        sys.exit(fetch(nvrtc, program, "ProgramLog"))
    ptx = fetch(nvrtc, program, "PTX")
    digest = hashlib.sha256(source).hexdigest()
    print(f"// Made by scripts/kernels from the source with SHA-256 {digest}")
    print(re.sub(r"(?m)^\.version .*", f".version {PTX_VERSION}", ptx).strip())


if __name__ == "__main__":
    main()
