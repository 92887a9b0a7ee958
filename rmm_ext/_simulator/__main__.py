"""`python -m simcuda COMMAND...` runs a command on the simulated GPUs."""

import os
import signal
import sys

from .build import BuildError
from .environment import with_simulator

try:
    environment = with_simulator(os.environ)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(sys.argv[1], sys.argv[1:], environment)
except BuildError as error:
    sys.exit(f"simcuda: {error}")
except OSError as error:
    sys.exit(f"simcuda: cannot run {sys.argv[1]}: {error.strerror}")
