"""Front ends: each turns its flags into a Plan and shows the Report."""
