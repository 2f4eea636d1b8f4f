"""ray job submit --working-dir . -- python jobs/train.py captioner|language ARGUMENTS [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["train", *sys.argv[1:]])
