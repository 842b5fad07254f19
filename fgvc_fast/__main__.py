"""`python -m fgvc_fast`."""

import sys

from fgvc_fast.cli import main

if __name__ == "__main__":
    sys.exit(main())
