"""The deployment that opens the ports."""
