"""ray job submit --working-dir . -- python jobs/report.py RUN [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["report", *sys.argv[1:]])
