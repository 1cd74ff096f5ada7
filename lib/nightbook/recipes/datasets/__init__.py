"""Reading and checking data sets on disk. Nothing here loads torch."""
