"""ray job submit --working-dir . -- python jobs/features.py INPUT FEATURES [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["features", *sys.argv[1:]])
