"""ray job submit --working-dir . -- python jobs/evaluate.py RUN|FILE [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["evaluate", *sys.argv[1:]])
