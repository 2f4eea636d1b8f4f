"""ray job submit --working-dir . -- python jobs/pack.py INPUT SHARDS"""

import sys

from zsvc.cli.main import main

main(["pack", *sys.argv[1:]])
