"""From flags, plan files and Python arguments to a Plan."""
