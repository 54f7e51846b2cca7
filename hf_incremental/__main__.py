import sys

from hf_incremental.cli import main

sys.exit(main())
