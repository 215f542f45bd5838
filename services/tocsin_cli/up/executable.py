"""The command line that runs `tocsin` in a subprocess."""

import sys

# -P prevents files in the working directory from shadowing installed packages.
TOCSIN_COMMAND = (sys.executable, "-P", "-m", "tocsin_cli")
