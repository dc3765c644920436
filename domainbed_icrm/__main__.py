import sys

from domainbed_icrm.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
