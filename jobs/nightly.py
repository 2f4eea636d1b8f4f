"""ray job submit --working-dir . -- python jobs/nightly.py CONFIG [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["nightly", *sys.argv[1:]])
