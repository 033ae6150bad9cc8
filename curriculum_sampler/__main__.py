import sys

from curriculum_sampler.cli import main

if __name__ == "__main__":
    sys.exit(main())
