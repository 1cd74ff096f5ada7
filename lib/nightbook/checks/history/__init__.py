"""What many nights show together."""
