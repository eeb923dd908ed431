import sys

from rl_plugins.cli.main import main

sys.exit(main())
