"""The `metainfer` command."""

import signal
import sys

from metainfer import _native


def main() -> None:
    # Python's handler would only take note of Ctrl-C, and act on it once the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # By path, since `-m` would let files in the current directory shadow modules.
    sys.exit(_native.command(sys.argv[1:], [sys.executable, __file__]))


if __name__ == "__main__":
    main()
