"""A file for each rule, under the name that users see."""
