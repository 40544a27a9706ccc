"""Real crawls and real servers, all on loopback, for the benchmarks and the chaos run."""
