"""The command lines of the tools that modelstress replaces."""
