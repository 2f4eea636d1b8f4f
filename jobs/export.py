"""ray job submit --working-dir . -- python jobs/export.py RUN OUT [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["export", *sys.argv[1:]])
