"""From a file in any format to Examples."""
