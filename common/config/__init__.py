"""The settings of every command, each declared once. The flags and their help derive from them."""
