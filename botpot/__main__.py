"""The entry point of ``python -m botpot``."""

from botpot.cli import main

main()
