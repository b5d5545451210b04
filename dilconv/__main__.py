"""`python -m dilconv info | check | bench`."""

import sys

from dilconv._cli import main

if __name__ == "__main__":
    sys.exit(main())
