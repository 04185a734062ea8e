import sys

from moe_mx.cli import main

if __name__ == "__main__":
    sys.exit(main())
