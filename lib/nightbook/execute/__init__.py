"""Running a job under papermill."""
