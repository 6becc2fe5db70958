"""The `manta` command, for a source tree that is not installed."""

from deployments.cli.entry import main

main()
