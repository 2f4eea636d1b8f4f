"""ray job submit --working-dir . -- python jobs/sets.py INPUT OUTPUT [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["sets", *sys.argv[1:]])
