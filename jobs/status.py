"""ray job submit --working-dir . -- python jobs/status.py RUN [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["status", *sys.argv[1:]])
