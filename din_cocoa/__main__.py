import sys

from din_cocoa.cli import main as cli

if __name__ == "__main__":
    sys.exit(cli.main())
