"""Makes tallow, on Arm Linux, compile and link as it does on an M1 Mac. A pytest plugin, or a launcher:

    python -m mach_o SCRIPT [ARGUMENTS]

LLVM's Linux build can't make Darwin's JIT, so Linux's is given the Mach-O objects, and what Darwin's would do
about the underscore in front of each C name is done here. Child processes are not affected.
"""

import runpy
import sys

import llvmlite.binding as llvm

from tallow.support import system

_MAGIC = bytes.fromhex("cffaedfe")


class _Library(llvm.JITLibraryBuilder):
    def add_object_img(self, image):
        assert image.startswith(_MAGIC), "the kernel is not Mach-O"
        return super().add_object_img(image)

    def export_symbol(self, name):
        return super().export_symbol(f"_{name}")


_exported, _c_function = llvm.ResourceTracker.__getitem__, system.math_function
llvm.JITLibraryBuilder = _Library
llvm.ResourceTracker.__getitem__ = lambda library, name: _exported(library, f"_{name}")
system.math_function = lambda name: _c_function(name[1:]) if name.startswith("_") else 0

# On Apple silicon LLVM names the CPU, and lists none of its features.
llvm.get_process_triple = lambda: "arm64-apple-darwin24.0.0"
llvm.get_host_cpu_name = lambda: "apple-m1"
llvm.get_host_cpu_features = dict

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
