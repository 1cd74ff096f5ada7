"""Running a night, and telling people of it."""
