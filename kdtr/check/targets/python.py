"""The `--impl` route: a Python file, a module or the built-in kernels, served by a child."""

import sys
from pathlib import Path

import kdtr
from kdtr.check.targets.process import ProcessTarget
from kdtr.fixtures.registry import plugin_folders

BUILTIN = "gpu"
# Importing a framework and making a CUDA context take far longer than a case does.
_IMPORT_SECONDS = 120

# The child must import this same kdtr, installed or not, but not leave its folder on sys.path.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); import kdtr; del sys.path[0]; "
    "from kdtr.check.serve import main; main(sys.argv.pop(1), sys.argv.pop(1).splitlines())"
)


def python_target(impl: str, timeout: float) -> ProcessTarget:
    home = str(Path(kdtr.__file__).parent.parent)
    # -P: files in the working folder must not shadow kdtr's own imports.
    # -u and faulthandler: a crash leaves its last prints and its Python stack in the log.
    command = [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _BOOTSTRAP, home, impl]
    command.append("\n".join(plugin_folders()))
    return ProcessTarget(
        command, timeout, startup_extra=_IMPORT_SECONDS, builtin=impl == BUILTIN, takes_views=True
    )
