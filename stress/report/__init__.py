"""Pure functions from a Report to text, HTML, XML and metrics."""
