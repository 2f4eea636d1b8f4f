"""ray job submit --working-dir . -- python jobs/bank.py CAPTIONS BANK"""

import sys

from zsvc.cli.main import main

main(["bank", *sys.argv[1:]])
