"""The live dashboard. It draws snapshots and measures nothing."""
