import sys

from initwatch.cli import main

sys.exit(main())
