"""Real parts for the tests: a site, crawls in this process and in others, and servers."""
