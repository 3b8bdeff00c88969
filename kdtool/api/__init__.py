"""One function per command. Each returns the object that `--json` prints."""
