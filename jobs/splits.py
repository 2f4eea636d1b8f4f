"""ray job submit --working-dir . -- python jobs/splits.py ANNOTATIONS OUT [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["splits", *sys.argv[1:]])
