"""The observer, which has every patch of torch that watches a training, and ways to look at what it reports."""
