"""The operating system and the hardware: CPUs, memory, sensors and shared status."""
