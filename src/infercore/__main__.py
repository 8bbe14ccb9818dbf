"""`python -m infercore`."""

from infercore.cli.main import main

main()
