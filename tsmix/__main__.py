import sys

from tsmix._src.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
