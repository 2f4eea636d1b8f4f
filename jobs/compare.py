"""ray job submit --working-dir . -- python jobs/compare.py RUN_A RUN_B [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["compare", *sys.argv[1:]])
