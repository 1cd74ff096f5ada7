"""The file formats, and the suite folder that holds them."""
