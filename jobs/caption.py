"""ray job submit --working-dir . -- python jobs/caption.py INPUT RUN [OPTIONS]"""

import sys

from zsvc.cli.main import main

main(["caption", *sys.argv[1:]])
