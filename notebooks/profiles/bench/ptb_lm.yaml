profile: bench
epochs: 3
vocabulary: 10000
tokens: 200000
deadline: 3600
