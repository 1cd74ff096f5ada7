"""What runs inside an unchanged command. Its Python may not be ours, so this needs only the standard library."""
